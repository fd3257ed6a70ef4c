"""The report and the guard."""

import pytest
import torch

from compile_models import Block, Stack, assert_same_step, compiled_copy, features, step
from leantrain_compile import CompileError, CompileWarning, compile_report

pytestmark = pytest.mark.version_sensitive


class Indexed(Block):
    def forward(self, hidden):
        return super().forward(hidden) / (self.index + 1)


class Branching(Block):
    def forward(self, hidden):
        hidden = super().forward(hidden)
        if hidden.sum() > 0:
            return hidden.sin()
        return hidden.cos()


class Uncompilable(Block):
    @torch.compiler.disable
    def forward(self, hidden):
        return super().forward(hidden)


def test_an_index_that_is_not_used_costs_nothing():
    model = compiled_copy(Stack(depth=12))
    assert "layers.0 and 11 more: never called" in str(compile_report(model))
    step(model, features())
    assert str(compile_report(model)).startswith("12 of 12 blocks ran compiled, in 1 graph that took")


def test_an_index_that_is_used_is_named_or_costs_nothing(recwarn):
    reference = Stack(Indexed, depth=12)
    model = compiled_copy(reference, backend="eager")
    assert_same_step(model, reference, features())
    report = compile_report(model)
    complaints = [str(warning.message) for warning in recwarn if warning.category is CompileWarning]
    if report.graphs == 1:  # some releases make the index an input of the graph
        assert complaints == []
    else:
        (complaint,) = complaints
        assert "max_recompiles=7: layers.8: the attribute `self.index`" in complaint
        assert "Keep it in a buffer" in str(report)


def test_strict_mode_raises_at_the_first_recompile_past_the_allowance():
    model = compiled_copy(Stack(), dynamic=False, max_recompiles=2, strict=True)
    for length in (3, 4, 5):
        step(model, features(length))
    with pytest.raises(CompileError, match=r"has another shape.* Leave dynamic=True"):
        step(model, features(6))


def test_reaching_dynamos_limit_is_a_reported_fall_back():
    model = compiled_copy(Stack(depth=2), backend="eager", dynamic=False, max_recompiles=0)
    with pytest.warns(CompileWarning) as seen:  # noqa: PT031
        for length in range(2, 32):
            step(model, features(length))
    assert any("reached the limit on graphs" in str(warning.message) for warning in seen)
    assert compile_report(model).eager_blocks == ["layers.0", "layers.1"]


def evaluate(model):
    with torch.no_grad():
        model(**features())


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        model(**features())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (evaluate, "between training and evaluation"),
        (under_autocast, "autocast"),
        (lambda model: model(torch.randn(1, 5, 3)), "a batch of one"),
        (lambda model: model.double()(torch.randn(2, 5, 3).double()), "another dtype"),
        (lambda model: (model.layers[0].up.requires_grad_(False), model(**features())), "require a gradient"),
        (
            lambda model: (model.layers[0].up.register_forward_hook(lambda *_: None), model(**features())),
            "hook",
        ),
    ],
)
def test_each_recompile_has_a_cause_in_plain_words(change, cause):
    model = compiled_copy(Stack(), backend="eager")
    step(model, features())
    change(model)
    event = compile_report(model).recompiles[0]
    assert cause in event.cause, event.detail
    assert event.block == "layers.0"


def test_a_graph_break_has_a_cause_a_place_and_a_remedy():
    reference = Stack(Branching)
    model = compiled_copy(reference)
    assert_same_step(model, reference, features())
    report = compile_report(model)
    (event,) = report.graph_breaks
    assert event.cause == "a branch depends on a tensor's value"
    assert "torch.where" in event.remedy
    assert event.location.endswith(f"test_report.py:{Branching.forward.__code__.co_firstlineno + 2}")
    assert report.eager_blocks == []


@pytest.mark.parametrize("strict", [False, True])
def test_a_block_without_a_graph_is_reported_at_once(strict):
    model = compiled_copy(Stack(Uncompilable), strict=strict)
    expectation = pytest.raises if strict else pytest.warns
    with expectation(
        CompileError if strict else CompileWarning, match=r"layers\.0 ran eagerly, because the code"
    ):
        step(model, features())
    assert compile_report(model).compiled_blocks == []


class Activation(torch.nn.Module):
    def forward(self, hidden):
        return hidden.tanh()


class BranchingInALoop(Block):
    def __init__(self, index):
        super().__init__(index)
        self.activation = Activation()

    def forward(self, hidden):
        for _ in range(2):
            if hidden.square().sum() > 0:
                hidden = self.down(self.activation(self.up(hidden)))
        return hidden


def test_a_compiled_activation_does_not_make_a_compiled_block():
    with pytest.raises(CompileError, match=r"layers\.0 ran eagerly"):
        step(compiled_copy(Stack(BranchingInALoop), backend="eager", strict=True), features())


def test_parametrized_layers_are_named():
    model = Stack()
    for layer in model.layers:
        torch.nn.utils.parametrizations.weight_norm(layer.up)
    with pytest.raises(CompileError, match=r"`self\.up` has another class in each block"):
        step(compiled_copy(model, backend="eager", max_recompiles=1, strict=True), features())


def test_compilation_that_is_switched_off_is_reported():
    model = compiled_copy(Stack())
    with (
        torch._dynamo.config.patch(disable=True),
        pytest.warns(CompileWarning, match="TORCH_COMPILE_DISABLE"),
    ):
        step(model, features())
