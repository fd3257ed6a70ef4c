"""A chunked model under whole-model `torch.compile`."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from head_reference import CountedInductor
from leantrain_head import FullLogitsWarning, chunked_logprobs
from leantrain_head._compat import DYNAMO_TRACES_TENSOR_SUBCLASSES as WHOLE
from leantrain_head._compat import peak_bytes
from tiny_models import CLASSES, Normalised, adapted, batch_of, centred, chunked_copy, step, tiny, with_head

pytestmark = pytest.mark.version_sensitive
SHALLOW = {"num_hidden_layers": 0}  # tracing a layer takes longer than all that these tests are about


def assert_compiled_step(model, reference, batch, **options):
    batch = {**batch, "use_cache": False}
    torch.testing.assert_close(
        step(model, batch, **options), step(reference, batch, **options), rtol=1e-4, atol=1e-5
    )


@pytest.fixture
def right_embeddings():
    """On one thread, the inductor of torch 2.5 and 2.6 otherwise loses the gradients of repeated tokens."""
    from torch._inductor import config

    with config.patch({"cpp.dynamic_threads": "2.5" <= torch.__version__ < "2.7"}):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("right_embeddings")
def test_one_graph_for_all_lengths_and_no_full_logits(request):
    reference, backend = (
        tiny("gemma2", **({} if request.config.getoption("thorough") else SHALLOW)),
        CountedInductor(),
    )
    model = chunked_copy(reference)
    model.compile(backend=backend, fullgraph=WHOLE, dynamic=True)
    assert_compiled_step(model, reference, batch_of(37))
    graphs = len(backend.graphs)
    for length in (11, 50, 64, 101):
        assert_compiled_step(model, reference, batch_of(length))
    assert len(backend.graphs) == graphs
    assert graphs == 1 or not WHOLE

    batch = {**batch_of(101), "use_cache": False}
    assert peak_bytes(lambda: step(model, batch), torch.device("cpu")) < 2 * 101 * CLASSES * 4 * 1.5
    output = model(**batch)
    torch.testing.assert_close(output.logits, reference(**batch).logits, rtol=1e-4, atol=1e-4)
    output = model(**batch)
    model.lm_head.weight.data += 1
    with pytest.raises(RuntimeError, match="before the optimizer step"):
        output.logits.sum()


@pytest.mark.repeat
@pytest.mark.slow
@pytest.mark.parametrize("head", ["lora", "subclass"])
def test_the_general_path(head):
    if head == "lora":
        base, options = tiny(**SHALLOW), {"target_modules": ["lm_head"]}
        reference, model = adapted(copy.deepcopy(base), options), adapted(chunked_copy(base), options)
    else:
        reference = with_head(Normalised, **SHALLOW)
        model = chunked_copy(reference)
    model.compile(backend="aot_eager", fullgraph=WHOLE, dynamic=True)
    assert_compiled_step(model, reference, batch_of(37))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (3, 64):
            assert_compiled_step(model, reference, batch_of(length))


@pytest.mark.repeat
@pytest.mark.slow
def test_a_graph_break_between_head_and_loss():
    reference = tiny(**SHALLOW)
    reference.lm_head.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    model = chunked_copy(reference)
    model.compile(backend="aot_eager")
    for length in (20, 31):
        assert_compiled_step(model, reference, batch_of(length))


def test_logits_leave_the_graph_deferred_and_differentiable():
    reference, ids = tiny(**SHALLOW), batch_of()["input_ids"]
    model = chunked_copy(reference)
    model.compile(backend="aot_eager", fullgraph=WHOLE)
    loss_of = lambda output: chunked_logprobs(output.logits[:, :-1], ids[:, 1:]).mean()  # noqa: E731
    assert_compiled_step(model, reference, {"input_ids": ids}, loss_of=loss_of)


def test_a_fallback_is_reported_from_inside_a_graph():
    reference = with_head(centred, **SHALLOW)
    model = chunked_copy(reference)
    model.compile(backend="aot_eager", fullgraph=WHOLE)
    with pytest.warns(FullLogitsWarning, match="`mean`"):
        assert_compiled_step(model, reference, batch_of())


class Reversed(torch.autograd.Function):
    """Its backward is not the derivative of its forward, so only that backward gives the right gradient."""

    @staticmethod
    def forward(ctx, logits, read):
        return read(logits)

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient, None


READERS = {
    "a function": lambda logits: Reversed.apply(logits, torch.tanh).square().mean(),
    "a function that reads nothing": lambda logits: Reversed.apply(logits, lambda x: x).square().mean(),
    "a reentrant checkpoint": lambda logits: checkpoint(torch.sin, logits, use_reentrant=True).mean(),
    "a hook": lambda logits: (logits.register_hook(lambda gradient: -gradient), logits.sin().mean())[1],
    "C++": lambda logits: torch.jit.script(mean_sine)(logits),
}


def mean_sine(logits):
    return logits.sin().mean()


@pytest.mark.filterwarnings("ignore:The full logits")
@pytest.mark.parametrize("reader", READERS)
def test_any_reader_of_logits_that_have_left_the_graph(reader):
    reference, ids = tiny(**SHALLOW), batch_of()["input_ids"]
    model = torch.compile(chunked_copy(reference), backend="aot_eager", fullgraph=WHOLE)
    options = {"loss_of": lambda output: READERS[reader](output.logits)}
    actual, expected = (
        step(each, {"input_ids": ids, "use_cache": False}, **options) for each in (model, reference)
    )
    torch.testing.assert_close(*([loss, *gradients.values()] for loss, gradients in (actual, expected)))


@pytest.mark.filterwarnings("ignore:The full logits")
@pytest.mark.parametrize("reader", list(READERS)[:4])
def test_any_reader_inside_the_compiled_code(reader):
    def gradients(model, compile):
        loss = compile(lambda: READERS[reader](model(ids, use_cache=False).logits))()
        return torch.autograd.backward(loss) or [each.grad for each in model.parameters()]

    reference, ids = tiny(**SHALLOW), batch_of()["input_ids"]
    actual = gradients(chunked_copy(reference), torch.compile(backend="aot_eager"))
    torch.testing.assert_close(actual, gradients(reference, lambda function: function))
