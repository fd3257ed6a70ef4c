import pytest
import torch

from head_reference import CountedInductor, assert_matches, plain_loss, plain_scores, problem
from leantrain_head import linear_cross_entropy, token_logprobs
from leantrain_head._compat import peak_bytes

pytestmark = pytest.mark.version_sensitive

EVERYTHING = {
    "label_smoothing": 0.1,
    "softcap": 5.0,
    "logit_scale": 0.5,
    "z_loss": 0.01,
    "chunk_bytes": 20_000,
}


@pytest.mark.repeat(when=lambda options: options is not EVERYTHING)
@pytest.mark.parametrize(
    "options", [{}, EVERYTHING, {"reduction": "none"}], ids=["plain", "everything", "none"]
)
def test_one_whole_graph_serves_twenty_lengths(options):
    backend = CountedInductor()
    compiled = torch.compile(linear_cross_entropy, backend=backend, fullgraph=True, dynamic=True)
    for length in range(3, 120, 6):
        assert_matches(compiled, plain_loss, *problem((2, length), masked=0.3), **options)
    assert len(backend.graphs) == 1


def test_without_dynamic_only_the_second_length_compiles_again():
    backend = CountedInductor()
    compiled = torch.compile(linear_cross_entropy, backend=backend, fullgraph=True)
    for length in (5, 9, 33, 64, 200):
        assert_matches(compiled, plain_loss, *problem((length,)), denominator=length + 7)
    assert len(backend.graphs) == 2


def test_logprobs_and_entropy():
    def compiled(*args):
        scores = torch.compile(token_logprobs, fullgraph=True)(
            *args, entropy=True, temperature=2.0, softcap=3.0
        )
        return torch.stack(scores[:2])

    def reference(*args):
        return torch.stack(plain_scores(*args, temperature=2.0, softcap=3.0)[:2])

    assert_matches(compiled, reference, *problem(masked=0.2))


def test_a_frozen_head_under_autocast_and_no_grad():
    hidden, weight, target, _ = problem()
    compiled = torch.compile(linear_cross_entropy, fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert_matches(compiled, plain_loss, hidden.bfloat16(), weight.detach(), target, tolerance=1e-2)
    with torch.no_grad():
        torch.testing.assert_close(compiled(hidden, weight, target), plain_loss(hidden, weight, target))


def test_a_bad_target_is_named_from_inside_a_graph():
    hidden, weight, target, _ = problem()
    target[3] = 500
    with pytest.raises(IndexError, match="target holds 500"):
        torch.compile(linear_cross_entropy, fullgraph=True)(hidden, weight, target)


def test_compiled_code_holds_no_full_logits():
    hidden, weight, target, _ = problem((1000,), 8, 4000)
    compiled = torch.compile(linear_cross_entropy, fullgraph=True)
    step = lambda: compiled(hidden, weight, target, chunk_bytes=2**20).backward()  # noqa: E731
    step()
    assert peak_bytes(step, hidden.device) < 2 * 2**20
