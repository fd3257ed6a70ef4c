import copy

import pytest
import torch
from torch import nn

from leantrain_head import verify_head
from tiny_models import CLASSES, Counting, batch_of, chunked_copy, step, tiny, with_head


@pytest.mark.version_sensitive
def test_an_exact_chunked_model_passes_with_less_memory():
    verdict = verify_head(chunked_copy(tiny("gemma2")), batch_of(100))
    assert verdict
    assert 0 < verdict.peak_bytes < verdict.reference_peak_bytes / 3
    assert str(verdict).startswith("exact and chunked\n")


@pytest.mark.parametrize("chunked", [False, True])
def test_the_model_is_left_as_it_was(chunked):
    model, batch = with_head(Counting), batch_of()
    model.model.layers[0].self_attn.attention_dropout = 0.5
    gradients = step(model, batch)[1]
    if chunked:
        model = chunked_copy(model)
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name]
    before = copy.deepcopy((model.state_dict(), gradients, torch.get_rng_state()))
    classes = [type(module) for module in model.modules()]

    verdict = verify_head(model, batch)

    assert (verdict.exact, verdict.chunked, bool(verdict)) == (True, False, False)
    assert "updates its buffers" in str(verdict)
    after = model.state_dict(), {name: p.grad for name, p in model.named_parameters()}, torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert [type(module) for module in model.modules()] == classes


def test_a_head_that_fools_the_chunking_is_found_out():
    class SizeDependent(nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden) * (3 if hidden.numel() > 1000 else 1)

    verdict = verify_head(chunked_copy(with_head(SizeDependent)), batch_of())
    assert not verdict
    assert str(verdict).startswith("WRONG")


def test_a_model_that_does_not_repeat_itself_is_not_called_wrong():
    model, scales = tiny(), iter([1, 2, 3])
    model.model.norm.register_forward_hook(lambda module, args, hidden: hidden * next(scales))
    assert str(verify_head(model, batch_of())).startswith("unknown")


def test_a_failure_leaves_the_model_unchunked():
    model = tiny()
    with pytest.raises(ValueError, match="labels"):
        verify_head(model, {"input_ids": batch_of()["input_ids"]})
    with pytest.raises(IndexError):
        verify_head(model, {**batch_of(), "labels": torch.full((2, 40), CLASSES)})
    assert type(model.lm_head) is nn.Linear
