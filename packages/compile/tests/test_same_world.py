"""Compiled blocks give eager's gradients, and few graphs, where torch's own defaults would not."""

import copy
import pickle

import pytest
import torch
from torch import nn

from compile_models import Block, Stack, assert_same_step, compiled_copy, features
from leantrain_compile import CompileWarning, compile_report, uncompile_model

each_backend = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.repeat)]
)


class InFp32(Block):
    def forward(self, hidden):
        with torch.autocast("cpu", enabled=False):
            return super().forward(hidden.float())


@pytest.mark.version_sensitive
@each_backend
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 2**24)])
def test_a_region_outside_autocast_has_its_backward_in_fp32(dtype, scale, backend):
    plain, x, gradients = nn.Sequential(InFp32(), InFp32()), torch.randn(5, 8), []
    for model in (compiled_copy(plain, backend=backend), plain):
        with torch.autocast("cpu", dtype):
            loss = model(x).square().sum() * scale
        loss.backward()
        gradients.append([parameter.grad / scale for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


class Drifting(Block):
    def __init__(self, index):
        super().__init__()
        self.register_buffer("drift", torch.ones(8))

    def forward(self, hidden):
        self.drift.add_(0.3)
        return (super().forward(hidden) + self.drift).sin()


@each_backend
def test_backward_does_not_read_a_buffer_that_forward_has_overwritten(backend):
    assert_same_step(compiled_copy(plain := Stack(Drifting, depth=2), backend=backend), plain, features())


class WritingThroughData(Drifting):
    def forward(self, hidden):
        hidden = Block.forward(self, hidden * self.drift.clone())
        self.write(self.drift)
        return hidden + self.drift.data


@pytest.mark.version_sensitive
@pytest.mark.parametrize(
    "write",
    [
        lambda drift: drift.data.mul_(2),
        lambda drift: drift.data[:2].zero_(),
        lambda drift: setattr(drift, "data", drift + 1),
    ],
)
@pytest.mark.filterwarnings("ignore:.* ran eagerly, because it writes through")
def test_a_write_through_data_keeps_its_place(write, monkeypatch):
    monkeypatch.setattr(WritingThroughData, "write", staticmethod(write), raising=False)
    model = compiled_copy(plain := Stack(WritingThroughData, depth=2), backend="inductor")
    assert_same_step(model, plain, features())
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_hook_for_all_modules_fires_while_it_is_registered():
    model = compiled_copy(plain := Stack())
    assert_same_step(model, plain, features())
    doubling = nn.modules.module.register_module_forward_hook(lambda *call: 2 * call[2])
    with doubling, pytest.warns(CompileWarning, match="is for all modules"):
        assert_same_step(model, plain, features())
    assert_same_step(model, plain, features())
    assert compile_report(model).blocks["layers.0"].compiled == 2


class DropPath(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        if self.rate == 0.0 or not self.training:
            return x
        return x * x.new_empty(len(x), *[1] * (x.ndim - 1)).bernoulli_(1 - self.rate).div_(1 - self.rate)


class ScalingGradients(DropPath):
    def forward(self, x):
        return super().forward(x * self.rate + x.detach() * (1 - self.rate))


class Dropping(Block):
    def __init__(self, index, layer=DropPath):
        super().__init__()
        self.drop = layer(index / 20)

    def forward(self, hidden):
        hidden = hidden + self.drop(branch := self.up(hidden)[..., :8]) + self.drop(branch)
        return hidden + self.drop(self.down(self.up(hidden).tanh()))


def seeded_step(model, batch):
    torch.manual_seed(1)
    model.zero_grad()
    (loss := model(**batch)).backward()
    return loss, [parameter.grad for parameter in model.parameters()], torch.rand(1)


@pytest.mark.version_sensitive
@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch would merge two draws")
@each_backend
def test_blocks_that_drop_samples_at_different_rates_share_a_graph_and_draw_eagers_masks(backend):
    plain, batch = Stack(Dropping, depth=12), {"inputs": torch.randn(9, 5, 3)}
    model = compiled_copy(plain, backend=backend, strict=True)
    for training in (True, False):
        steps = (seeded_step(each.train(training), batch) for each in (model, plain))
        torch.testing.assert_close(*steps, rtol=1e-4, atol=1e-4)
    assert compile_report(model).graphs == 1
    if backend == "aot_eager":
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            other.layers[3].drop.rate = plain.layers[3].drop.rate = 0.9
            steps = (seeded_step(each.train(), batch) for each in (other, plain))
            torch.testing.assert_close(*steps, rtol=1e-4, atol=1e-4)
    assert not any("forward" in vars(module) for module in uncompile_model(model).modules())


@pytest.mark.parametrize("layer", [nn.Dropout, nn.LeakyReLU, ScalingGradients])
def test_other_layers_whose_numbers_differ_stay_in_the_graph(layer):
    plain = Stack(lambda index: Dropping(index + 1, layer), depth=2)
    model, batch = compiled_copy(plain), features()
    torch.testing.assert_close(*(seeded_step(each, batch) for each in (model, plain)))
    assert "forward" not in vars(model.layers[0].drop)


class ToldTheLength(Block):
    def forward(self, hidden, *, length):
        return super().forward(hidden)[:, :length]


@pytest.mark.version_sensitive
def test_a_whole_number_among_the_arguments_may_change():
    model = compiled_copy(nn.ModuleList([ToldTheLength(), ToldTheLength()]))
    for length in (5, 6, 7, 9):
        model[0](torch.randn(2, length + 7, 8), length=length)
    assert compile_report(model).graphs == 1


class PerImage(Block):
    def forward(self, hidden, lengths):
        parts = torch.split(self.up(hidden), lengths.tolist())
        return hidden + self.down(torch.cat([part.softmax(0) for part in parts]))


class Tower(Stack):
    def forward(self, inputs, lengths):
        hidden = self.embed(inputs)
        for layer in self.layers:
            hidden = layer(hidden, lengths)
        return hidden.square().mean()


def test_a_loop_over_images_does_not_compile_for_each_count():
    model, graphs = compiled_copy(plain := Tower(PerImage, depth=2)), []
    for count in range(2, 8):
        assert_same_step(
            model, plain, {"inputs": torch.randn(4 * count, 3), "lengths": torch.full((count,), 4)}
        )
        graphs.append(compile_report(model).graphs)
    assert graphs[-1] == graphs[2]
