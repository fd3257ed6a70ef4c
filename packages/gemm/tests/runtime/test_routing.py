"""Unmodified code runs the chosen kernel, and gets torch's results and torch's errors."""

import copy
import threading

import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from gemm_fakes import assert_accurate, choices, rows_of
from leantrain_gemm import disable, enable, tuning, tuning_report

pytestmark = pytest.mark.version_sensitive

FORMS = {
    "mm": lambda a, b, c: torch.mm(a[0], b[0]),
    "mm out": lambda a, b, c: torch.mm(a[0], b[0], out=c[0]),
    "addmm": lambda a, b, c: torch.addmm(c[0], a[0], b[0], alpha=0.5, beta=-2),
    "addmm column": lambda a, b, c: torch.addmm(c[0, :, :1], a[0], b[0]),
    "addmm out": lambda a, b, c: torch.addmm(c[0, 0].clone(), a[0], b[0], out=c[1]),
    "addmm into itself": lambda a, b, c: torch.addmm(c[0], a[0], b[0], beta=3, out=c[0]),
    "addmm ignoring NaN": lambda a, b, c: c[0].fill_(torch.nan).addmm_(a[0], b[0], beta=0, alpha=2),
    "addmm_": lambda a, b, c: c[0].addmm_(a[0], b[0]),
    "mm by columns": lambda a, b, c: torch.mm(a[0], b[0], out=a.new_empty(5, 9).T),
    "bias by columns": lambda a, b, c: torch.addmm(c[0, 0], a[0], b[0], out=a.new_empty(5, 9).T),
    "addmm_ by columns": lambda a, b, c: c[0].view(5, 9).T.addmm_(a[0], b[0], beta=2),
    "baddbmm by columns": lambda a, b, c: torch.baddbmm(c[0], a, b, out=a.new_empty(3, 5, 9).mT),
    "bmm": lambda a, b, c: torch.bmm(a, b),
    "bmm out": lambda a, b, c: torch.bmm(a, b, out=c),
    "bmm broadcast": lambda a, b, c: torch.bmm(a, b[:1].expand_as(b)),
    "baddbmm": lambda a, b, c: torch.baddbmm(c[0], a, b, beta=0.5),
    "baddbmm out": lambda a, b, c: torch.baddbmm(c.clone(), a, b, out=c),
    "baddbmm_": lambda a, b, c: c.baddbmm_(a, b, alpha=-1),
    "linear": lambda a, b, c: nn.functional.linear(a, b[0].T, c[0, 0]),
    "matmul": lambda a, b, c: a[None] @ b,
    "einsum": lambda a, b, c: torch.einsum("bik,bkj->bij", a, b),
}


def operands(dtype=torch.float32):
    source = torch.Generator().manual_seed(0)
    return [torch.randn(3, *shape, generator=source).to(dtype) for shape in ((9, 7), (7, 5), (9, 5))]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_form_runs_the_winner_once(clock, form, mode):
    fast, expected = clock.enter("fast", 1e-4), FORMS[form](*(wide := operands(torch.float64)))
    with mode(), tuning("results.csv"):
        for _ in range(2):
            fast.calls.clear()
            assert_accurate(FORMS[form](*(given := operands())), expected)
            assert_accurate(given[2], wide[2])
    assert len(fast.calls) == 1


LEFT_TO_TORCH = {
    "no rows": lambda a, b, c: a[0, :0] @ b[0],
    "no depth": lambda a, b, c: torch.addmm(c[0], a[0, :, :0], b[0, :0]),
    "no batch": lambda a, b, c: torch.bmm(a[:0], b[:0]),
    "broadcast rows": lambda a, b, c: a[0, :1].expand(9, 7) @ b[0],
    "doubly strided": lambda a, b, c: a[0, ::2, ::2] @ b[0, ::2],
    "resized out": lambda a, b, c: torch.mm(a[0], b[0], out=a.new_empty(0)),
    "doubly strided out": lambda a, b, c: torch.mm(a[0], b[0], out=a.new_empty(18, 10)[::2, ::2]),
    "alpha of 0": lambda a, b, c: torch.addmm(c[0], a[0], b[0], alpha=0),
    "integers": lambda a, b, c: a[0].long() @ b[0].long(),
    "complex": lambda a, b, c: (a[0] * 1j).conj() @ (b[0] * 1j),
    "sparse": lambda a, b, c: torch.mm(a[0].to_sparse(), b[0]),
    "meta": lambda a, b, c: torch.tensor((a.to("meta") @ b.to("meta")).shape),
}


@pytest.mark.parametrize("form", LEFT_TO_TORCH)
def test_unusual_calls_are_left_to_torch(clock, form):
    fast, expected = clock.enter("fast", 1e-4), LEFT_TO_TORCH[form](*operands())
    with tuning("results.csv"):
        assert all(LEFT_TO_TORCH[form](*operands()).equal(expected) for _ in range(2))
    assert fast.calls == []


@pytest.mark.parametrize(
    "mistake",
    [
        lambda a, b, c: torch.mm(a, b),
        lambda a, b, c: torch.mm(a[0], c[0]),
        lambda a, b, c: torch.mm(a[0], b[0].double()),
        lambda a, b, c: torch.mm(a[0], b[0], out=c[0].double()),
        lambda a, b, c: torch.bmm(a, b[:2]),
        lambda a, b, c: torch.addmm(c[0, :2], a[0], b[0], beta=0),
        lambda a, b, c: torch.addmm(c[0].double(), a[0], b[0]),
        lambda a, b, c: c[0, :1].addmm_(a[0], b[0]),
    ],
)
def test_mistakes_get_the_errors_of_torch(clock, mistake):
    clock.enter("fast", 1e-4)
    with pytest.raises(RuntimeError) as expected:
        mistake(*operands())
    with tuning("results.csv"):
        for form in FORMS.values():
            form(*operands())
        with pytest.raises(RuntimeError) as actual:
            mistake(*operands())
    assert str(actual.value) == str(expected.value)


def gradients(model, run, *inputs):
    model.zero_grad()
    run(*inputs).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_a_llama_forward_and_backward(clock):
    clock.favour("openblas")
    config = transformers.LlamaConfig(
        vocab_size=97, hidden_size=32, intermediate_size=72, num_hidden_layers=2, num_attention_heads=4
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(97, (2, 11))
    with FlopCounterMode(display=False) as plain:
        expected = gradients(model, lambda: model(ids).logits)
    with tuning("results.csv"), FlopCounterMode(display=False) as tuned:
        torch.testing.assert_close(gradients(model, lambda: model(ids).logits), expected)
    assert tuned.get_total_flops() == plain.get_total_flops()
    lines = [line for line in tuning_report().lines if not line.problem.batch]
    assert sum(line.calls for line in lines) == 3 * (2 * 7 + 1)
    assert {(line.problem.layout, line.choice) for line in lines} == {
        (x, "openblas") for x in ("nt", "nn", "tn")
    }


def test_inductor_graphs_run_the_winner_without_a_break_or_a_recompile(clock):
    fast, model = clock.enter("fast", 1e-4), nn.Sequential(nn.Linear(16, 40), nn.Linear(40, 8, bias=False))
    reference, compiled = copy.deepcopy(model), torch.compile(model, fullgraph=True, dynamic=True)
    x = torch.randn(22, 16)
    with tuning("results.csv"):
        gradients(model, compiled, x)
    fast.calls.clear()
    with torch._dynamo.config.patch(error_on_recompile=True):
        expected = gradients(model, compiled, x)
        assert fast.calls == []
        with tuning("results.csv"):
            actual = gradients(model, compiled, x)
    assert len(fast.calls) == 5
    torch.testing.assert_close((actual, expected), (gradients(reference, reference, x),) * 2)


def test_dynamo_does_not_trace_the_tuner(clock):
    fast, graphs = clock.enter("fast", 1e-4), []
    eager = torch.compiler.disable(lambda a: a @ a, recursive=False)
    with tuning("results.csv"):
        torch.compile(lambda a: eager(a + 1), backend=lambda g, _: graphs.append(g) or g)(torch.randn(4, 4))
    assert len(graphs) == 1
    assert fast.calls


def test_autocast_casts_what_it_would_and_no_more(clock):
    clock.enter("fast", 1e-4, lambda gemm: gemm.store(gemm.a @ gemm.b))
    a, b, c = (operand[0] for operand in operands())
    with torch.autocast("cpu"), tuning("results.csv"):
        for _ in range(2):
            assert (a @ b).dtype == torch.bfloat16
            assert_accurate(torch.mm(a, b, out=c), a.double() @ b.double())
    assert [row["dtype"] for row in rows_of()][:2] == ["bfloat16", "float32"]
    assert choices()[:2] == ["fast", "fast"]


def test_second_derivatives_and_vmap(clock):
    clock.enter("fast", 1e-4)
    a, b, _ = (operand.requires_grad_() for operand in operands(torch.float64))
    with tuning("results.csv"):
        assert torch.autograd.gradgradcheck(torch.bmm, (a, b), fast_mode=True)
        torch.testing.assert_close(torch.vmap(torch.mm)(a, b), a @ b)


def test_leaving_restores_torch_exactly(clock):
    def tables():
        return [torch._C._dispatch_dump_table(f"aten::{name}") for name in ("mm", "addmm.out", "baddbmm_")]

    before = tables()
    enable("outer.csv")
    with pytest.raises(KeyError), tuning("inner.csv"):
        {}[len(torch.ones(2, 2) @ torch.ones(2, 2))]
    assert tables() != before
    torch.ones(9, 9) @ torch.ones(9, 9)
    disable(), disable()
    assert tables() == before
    assert [[row["m"] for row in rows_of(path)] for path in ("inner.csv", "outer.csv")] == [["2"], ["9"]]


def test_threads_share_one_tuning(clock):
    clock.enter("fast", 1e-4)
    (a, b, _), products = operands(), []
    with tuning("results.csv"):
        threads = [threading.Thread(target=lambda: products.append(a @ b)) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_accurate(torch.stack(products), (a.double() @ b.double()).expand(4, -1, -1, -1))
    assert [line.calls for line in tuning_report().lines] == [4]


@pytest.mark.parametrize("rowwise", [False, True])
def test_scaled_fp8(clock, rowwise):
    clock.favour("upcast")
    a, b = torch.randn(32, 48).to(torch.float8_e4m3fn), torch.randn(16, 48).to(torch.float8_e4m3fn).T
    scales = (torch.rand(32, 1), torch.rand(1, 16)) if rowwise else (torch.rand(()), torch.rand(()))
    bias = torch.randn(16, dtype=torch.bfloat16)
    try:
        torch._scaled_mm(a, b, *scales, bias, out_dtype=torch.bfloat16)
    except (RuntimeError, TypeError):
        pytest.skip("this torch has no such product on a CPU")
    with tuning("results.csv"):
        actual = torch._scaled_mm(a, b, *scales, bias, out_dtype=torch.bfloat16)
    assert_accurate(actual, a.double() @ b.double() * scales[0] * scales[1] + bias)
    assert choices() == ["upcast"]
