"""Plain PyTorch in fp64, and ways to see what a call really did."""

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode


def problem(tokens=(49,), width=16, classes=129, dtype=torch.float32, masked=0.0, device="cpu"):
    """Returns hidden, weight, target, bias."""
    hidden = torch.randn(*tokens, width)
    weight = torch.randn(classes, width) * 2 / width**0.5
    target = torch.randint(classes, tokens).masked_fill(torch.rand(tokens) < masked, -100).to(device)
    hidden, weight, bias = (
        t.to(device, dtype).requires_grad_() for t in (hidden, weight, torch.randn(classes))
    )
    return hidden, weight, target, bias


def full_logits(hidden, weight, bias=None, logit_scale=1.0, softcap=None):
    logits = F.linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * logit_scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def plain_loss(
    hidden, weight, target, bias=None, *,
    reduction="mean", ignore_index=-100, label_smoothing=0.0, class_weight=None,
    logit_scale=1.0, softcap=None, z_loss=0.0, denominator=None, chunk_bytes=None,
):  # fmt: skip
    logits = full_logits(hidden, weight, bias, logit_scale, softcap).reshape(-1, len(weight))
    flat = target.reshape(-1)
    counted = flat != ignore_index
    class_weight = None if class_weight is None else class_weight.to(logits.dtype)
    losses = F.cross_entropy(
        logits,
        flat,
        class_weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    losses = losses + z_loss * logits.logsumexp(-1).square() * counted
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses.view(target.shape)
    if denominator is None:
        denominator = counted.sum() if class_weight is None else class_weight[flat[counted]].sum()
    return losses.sum() / (denominator or 1)


def plain_scores(hidden, weight, target, bias=None, *, temperature=1.0, logit_scale=1.0, softcap=None):
    logits = full_logits(hidden, weight, bias, logit_scale, softcap) / temperature
    distribution = torch.distributions.Categorical(logits=logits)
    counted = target != -100
    return (
        distribution.log_prob(target.clamp(min=0)).where(counted, 0),
        distribution.entropy().where(counted, 0),
        logits.argmax(-1).where(counted, -100),
    )


def with_gradients(function, *args, fp64=False, **options):
    """The result, then the gradient of each trainable argument under a fixed, uneven upstream gradient."""

    def copy(arg):
        if not isinstance(arg, torch.Tensor) or not arg.is_floating_point():
            return arg
        return (
            arg.detach().to(torch.float64 if fp64 else arg.dtype, copy=True).requires_grad_(arg.requires_grad)
        )

    args = [copy(arg) for arg in args]
    result = function(*args, **options)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
    if result.numel() > 1:
        upstream.view(-1)[0] = 0
    trainable = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    return [result.detach(), *torch.autograd.grad(result, trainable, upstream.to(result))]


def assert_matches(function, reference, *args, tolerance=2e-5, **options):
    actual = with_gradients(function, *args, **options)
    expected = with_gradients(reference, *args, fp64=True, **options)
    for got, wanted in zip(actual, expected, strict=True):
        scale = max(wanted.abs().max().item(), 1e-2) if wanted.numel() else 1
        torch.testing.assert_close(got.double(), wanted, rtol=tolerance, atol=tolerance * scale)


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def gemm_flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


class Allocations(TorchDispatchMode):
    """Records the number of elements behind each tensor that an operation makes."""

    def __init__(self):
        super().__init__()
        self.sizes = [0]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not any(output.alias_info for output in func._schema.returns):
            tensors = [t for t in tree_leaves(result) if type(t) is torch.Tensor]
            self.sizes += [t.untyped_storage().nbytes() // t.element_size() for t in tensors]
        return result


class CountedInductor:
    """Real inductor, so that its own guards count too."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        self.graphs.append(graph)  # not before: Dynamo may abandon an attempt and trace again
        return compiled
