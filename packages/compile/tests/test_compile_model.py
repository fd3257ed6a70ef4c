"""`compile_model` as a transform: in place, repeatable, reversible, and with no effect on other code."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental import _config as shape_config

from compile_models import Block, Stack, assert_same_step, compiled_copy, features, step
from devices import ON_GPU
from leantrain_compile import (
    MissingCompilerError,
    compile_loss,
    compile_model,
    compile_report,
    torch_at_least,
    uncompile_model,
)
from leantrain_compile._toolchain import check_toolchain

pytestmark = pytest.mark.version_sensitive


def test_the_default_follows_the_torch_version():
    reference = Stack()
    model = copy.deepcopy(reference)
    assert compile_model(model) is model
    for length in (5, 9, 30):
        assert_same_step(model, reference, features(length))
    report = compile_report(model)
    assert report.compiled_blocks == (
        [f"layers.{i}" for i in range(4)] if torch_at_least("2.5") else ["Stack"]
    )
    assert report.graphs == 1
    assert report.compile_seconds > 0


def test_the_gradients_of_repeated_tokens_add_up_on_one_thread():
    reference = nn.Sequential(nn.Embedding(11, 64), nn.Tanh())
    model = compile_model(copy.deepcopy(reference), whole_model=True, strict=True)
    tokens, threads = torch.randint(11, (2, 37)), torch.get_num_threads()
    torch.set_num_threads(1)  # as under torchrun
    try:
        for each in (model, reference):
            each(tokens).sum().backward()
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad)


@pytest.mark.parametrize("whole_model", [False, True])
def test_the_override_and_a_backend_of_ones_own(whole_model):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    reference = Stack()
    model = compiled_copy(reference, backend=backend, whole_model=whole_model, fullgraph=True)
    assert_same_step(model, reference, features())
    (graph,) = graphs
    assert sum(node.target == "tanh" for node in graph.graph.nodes) == (4 if whole_model else 1)


@pytest.mark.parametrize("whole_model", [False, True])
def test_names_stay_and_state_dicts_load_both_ways(whole_model):
    plain, model = Stack(), compiled_copy(Stack(), whole_model=whole_model)
    step(model, features())
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in plain.named_parameters()]
    model.load_state_dict(plain.state_dict(), strict=True)
    assert_same_step(model, plain, features())
    Stack().load_state_dict(model.state_dict(), strict=True)


@pytest.mark.parametrize("whole_model", [False, True])
def test_twice_is_once_and_it_comes_off(whole_model):
    reference = Stack()
    model = compiled_copy(reference, whole_model=whole_model)
    step(model, features())
    step(compile_model(model, backend="aot_eager"), features())
    assert compile_report(model).graphs == 1
    assert {runs.compiled for runs in compile_report(model).blocks.values()} == {2}

    assert uncompile_model(model) is model
    assert [vars(module).keys() for module in model.modules()] == [
        vars(m).keys() for m in reference.modules()
    ]
    assert_same_step(model, reference, features())
    with pytest.raises(ValueError, match="call one of them first"):
        compile_report(model)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.repeat(when=lambda duplicate, whole_model: whole_model and duplicate is copy.deepcopy)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("whole_model", [False, True])
def test_a_copy_is_compiled_and_keeps_its_gradients_to_itself(duplicate, whole_model):
    reference = Stack()
    model = compiled_copy(reference, whole_model=whole_model)
    step(model, features())
    model.zero_grad()
    replica = duplicate(model)
    assert_same_step(replica, reference, features())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert compile_report(replica).graphs == 1


def test_a_forward_that_was_patched_before_still_runs_and_comes_back():
    model, calls = Stack(), []
    plain = model.layers[1].forward
    model.layers[1].forward = patched = lambda hidden: 2 * plain(hidden)
    batch = features()
    calls.append(step(model, batch))
    compile_model(model, backend="aot_eager", whole_model=False)
    torch.testing.assert_close(step(model, batch), calls[0])
    assert uncompile_model(model).layers[1].forward is patched


@pytest.mark.parametrize("place", ["layers.2", "layers.2.up"])
def test_a_hook_added_after_the_first_call_fires(place):
    reference = Stack()
    model = compiled_copy(reference)
    step(model, features())
    handles = [
        each.get_submodule(place).register_forward_hook(lambda module, args, output: output * 3)
        for each in (model, reference)
    ]
    assert_same_step(model, reference, features())
    for handle in handles:
        handle.remove()
    assert_same_step(model, reference, features())


def test_frozen_embeddings_add_no_graph():
    reference = Stack()
    reference.embed.requires_grad_(False)
    model = compiled_copy(reference)
    assert_same_step(model, reference, features())
    assert compile_report(model).graphs == 1


class Overwriting(Block):
    def forward(self, hidden):
        return super().forward(hidden.relu_())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_write_to_the_input_reaches_the_caller(frozen):
    reference = Stack(Overwriting)
    reference.embed.requires_grad_(not frozen)
    outcomes, inputs = [], features()["inputs"]
    for model in (compiled_copy(reference), reference):
        hidden = model.embed(inputs)
        loss = (model.layers[0](hidden) + hidden).square().sum()
        loss.backward()
        outcomes.append((loss, [parameter.grad for parameter in model.parameters()]))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("duplicate", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_is_refused(duplicate):
    model = compiled_copy(Stack())
    with pytest.raises(RuntimeError, match=r"shallow copy of the compiled layers\.0"):
        duplicate(model.layers[0])(torch.ones(8))


def test_a_forward_that_is_wrapped_afterwards_is_reported_and_comes_off():
    reference = Stack()
    model = compiled_copy(reference, whole_model=True)
    inner = model.forward
    model.forward = lambda inputs: inner(inputs)
    assert_same_step(model, reference, features())
    assert compile_report(model).graphs == 1
    assert_same_step(uncompile_model(model), reference, features())
    assert inner.runs.compiled == 1


def test_no_setting_leaks():
    configs = torch._dynamo.config, torch._inductor.config, shape_config
    before = [config.shallow_copy_dict() for config in configs]
    seen = []

    def backend(graph, inputs):
        seen.append(torch._dynamo.config.shallow_copy_dict())
        return graph.forward

    step(compiled_copy(Stack(), backend=backend), features())
    assert seen[0] != before[0]
    assert [config.shallow_copy_dict() for config in configs] == before


def test_many_models_do_not_share_a_limit():
    for _ in range(20):
        model = compiled_copy(Stack(depth=2), backend="eager", strict=True, max_recompiles=0)
        step(model, features())
        assert compile_report(model).graphs == 1


def test_a_deleted_model_is_freed():
    model = compiled_copy(Stack())
    step(model, features())
    weight = weakref.ref(model.layers[-1].up.weight)
    del model
    gc.collect()
    assert weight() is None


def test_inside_the_users_own_compile():
    reference = Stack()
    outer = torch.compile(compiled_copy(reference), backend="aot_eager", fullgraph=torch_at_least("2.5"))
    batch = features()
    torch.testing.assert_close(outer(**batch), reference(**batch))


@pytest.mark.parametrize("make", [lambda: F.cross_entropy, nn.CrossEntropyLoss])
def test_a_loss_on_its_own(make):
    loss = compile_loss(make())
    assert compile_loss(loss) is loss
    for length in (5, 9, 40):
        logits, target = torch.randn(length, 11, requires_grad=True), torch.randint(11, (length,))
        actual, expected = loss(logits, target), F.cross_entropy(logits, target)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))
    assert compile_report(loss).graphs == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "inducter"}, ValueError, "'inducter' is unknown. Use 'inductor'"),
        ({"backend": 3}, TypeError, "backend must be"),
        ({"mode": "fastest"}, RuntimeError, "mode"),
        ({"options": {"no_such_option": 1}}, RuntimeError, "no_such_option"),
        ({"max_recompiles": -1}, ValueError, "max_recompiles"),
        ({"blocks": nn.Conv2d}, ValueError, "no module that matches"),
        ({"blocks": Block, "whole_model": True}, ValueError, "contradict"),
    ],
)
def test_a_bad_argument_leaves_the_model_as_it_was(options, error, message):
    model = Stack()
    with pytest.raises(error, match=message):
        compile_model(model, **options)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_model_with_no_blocks():
    with pytest.raises(ValueError, match=r"no repeated blocks. Pass blocks= .* or whole_model=True"):
        compile_model(nn.Linear(2, 2))


def test_a_device_that_inductor_has_no_code_for():
    with pytest.raises(MissingCompilerError, match=r"cannot generate code for xla\. Use its maker's backend"):
        check_toolchain({"xla"})


@pytest.mark.skipif(ON_GPU, reason="a GPU needs no C++ compiler")
def test_a_missing_compiler():
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        with pytest.raises(MissingCompilerError, match=r"no-such-compiler was not found\. Install one"):
            compile_model(Stack())
        step(compiled_copy(Stack()), features())
