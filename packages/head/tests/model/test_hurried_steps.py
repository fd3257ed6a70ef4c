"""A step with labels makes no pass over the weight to detect changes, and is still never stale."""

import pytest
import torch

from tiny_models import batch_of, chunked_copy, tiny


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.detach()[7, 3].add_(1e-6),
        lambda weight: weight.data[7].mul_(1 + 1e-6),
        lambda weight: weight.data[:, 3].add_(torch.rand(len(weight)) / 100),
        lambda weight: weight.data[7, 3].add_(5),
        lambda weight: setattr(weight, "data", weight.data.double()),
        lambda weight: weight.untyped_storage().resize_(0),
    ],
    ids=[
        "an element",
        "a row through data",
        "a column through data",
        "an element through data",
        "cast",
        "freed",
    ],
)
def test_a_late_read_notices_a_change_of_the_weight(change):
    model = chunked_copy(tiny())
    (output := model(**batch_of())).loss.backward()
    output.logits.argmax(-1)
    change(model.lm_head.weight)
    with pytest.raises(RuntimeError, match="before the optimizer step"):
        output.logits.sum()


def test_a_change_between_the_head_and_the_loss_is_noticed():
    model = chunked_copy(tiny())
    model.lm_head.register_forward_hook(lambda head, *_: head.weight.data.mul_(2).numel() and None)
    with pytest.raises(RuntimeError, match="before the optimizer step"):
        model(**batch_of())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_late_read_passes_under_autocast(dtype):
    reference, batch = tiny(), batch_of()
    with torch.autocast("cpu", dtype):
        output, expected = chunked_copy(reference)(**batch), reference(**batch).logits
    torch.testing.assert_close(output.logits, expected)
