"""A sharded vocabulary, DDP and FSDP, on two real gloo processes."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from head_reference import plain_loss, plain_scores, problem, with_gradients
from leantrain_head import chunked_logprobs, linear_cross_entropy, token_logprobs
from processes import on_ranks
from tiny_models import batch_of, chunked_copy, step, tiny

pytestmark = pytest.mark.version_sensitive

EVERYTHING = {"label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.01, "logit_scale": 0.5}


def assert_sharded_matches(function, reference, classes, **options):
    hidden, weight, target, bias = problem(masked=0.2)
    actual = with_gradients(
        function, hidden, weight[classes], target, bias[classes], group=dist.group.WORLD, **options
    )
    result, hidden_gradient, *sharded = with_gradients(reference, hidden, weight, target, bias, **options)
    expected = [result, hidden_gradient, *(gradient[classes] for gradient in sharded)]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@on_ranks()
def test_uneven_shards():
    classes = [slice(0, 100), slice(100, 129)][dist.get_rank()]
    for reduction in ("mean", "none"):
        for chunk_bytes in (None, 2048, 32 * 100 * 4):
            options = {"reduction": reduction, "chunk_bytes": chunk_bytes, "class_weight": torch.rand(129)}
            assert_sharded_matches(linear_cross_entropy, plain_loss, classes, **options, **EVERYTHING)


@on_ranks()
def test_sharded_scores():
    def scores(*args, group):
        return torch.stack(token_logprobs(*args, entropy=True, prediction=True, group=group))

    assert_sharded_matches(
        scores, lambda *a: torch.stack(plain_scores(*a)), [slice(0, 60), slice(60, 129)][dist.get_rank()]
    )


@on_ranks()
def test_sharded_and_compiled():
    compiled = torch.compile(linear_cross_entropy, backend="aot_eager", fullgraph=True)
    assert_sharded_matches(compiled, plain_loss, [slice(0, 60), slice(60, 129)][dist.get_rank()])


@on_ranks()
def test_dtensor_weights():
    from torch.distributed._tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    hidden, weight, target, bias = problem()
    sharded = [distribute_tensor(t.detach(), mesh, [Shard(0)]).requires_grad_() for t in (weight, bias)]
    linear_cross_entropy(hidden, sharded[0], target, sharded[1]).backward()
    expected = torch.autograd.grad(plain_loss(hidden, weight, target, bias), (hidden, weight, bias))
    torch.testing.assert_close((hidden.grad, *(t.grad.full_tensor() for t in sharded)), expected)
    with pytest.raises(ValueError, match=r"Shard\(0\)"):
        linear_cross_entropy(hidden, sharded[0].redistribute(mesh, [Replicate()]), target)


@on_ranks()
def test_logits_are_never_exchanged():
    hidden, weight, target, _ = problem(classes=1000)
    with torch.profiler.profile(record_shapes=True) as profile:
        linear_cross_entropy(hidden, weight, target, group=dist.group.WORLD).backward()
    sent = [event.input_shapes[0] for event in profile.events() if event.name.startswith("gloo:")]
    assert sent == [[3], [7, 49], [49, 16]]


@on_ranks()
def test_ranks_with_other_tokens_are_refused():
    hidden, weight, target, _ = problem()
    with pytest.raises(ValueError, match="target differs between the ranks"):
        linear_cross_entropy(hidden, weight, target.roll(dist.get_rank()), group=dist.group.WORLD)


def assert_data_parallel(wrap, frozen_trunk=False, labelled=True):
    reference, batches = tiny(), [batch_of(), batch_of()]
    reference.model.requires_grad_(not frozen_trunk)

    def gradients(model, batch):
        if labelled:
            return step(model, batch)[1]
        ids = batch["input_ids"]
        return step(model, {"input_ids": ids}, lambda output: chunked_logprobs(output.logits, ids).mean())[1]

    expected = [copy.deepcopy(gradients(reference, batch)) for batch in batches]
    model = wrap(chunked_copy(reference))
    for _ in range(2):
        actual = gradients(model, batches[dist.get_rank()])
        assert len(actual) == len(expected[0])
        for name, gradient in actual.items():
            name = name.removeprefix("module.")
            whole = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
            torch.testing.assert_close(
                whole, (expected[0][name] + expected[1][name]) / 2, rtol=1e-4, atol=1e-5
            )


@on_ranks()
def test_ddp():
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        for labelled in (True,) if "static_graph" in options else (True, False):
            wrap = lambda model: torch.nn.parallel.DistributedDataParallel(model, **options)  # noqa: B023, E731
            assert_data_parallel(wrap, labelled=labelled)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="FSDP2 needs a GPU on this torch")
@on_ranks()
def test_fsdp():
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for own_unit in (False, True):

        def wrap(model, own_unit=own_unit):
            for module in [*model.model.layers, *[model.lm_head] * own_unit, model]:
                fully_shard(module, mesh=mesh)
            return model

        for frozen_trunk, labelled in ((False, True), (True, True), (False, False)):
            assert_data_parallel(wrap, frozen_trunk, labelled)
