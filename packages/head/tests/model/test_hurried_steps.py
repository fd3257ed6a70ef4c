"""A step with labels sums no weight and queues its work before it waits, and is still never stale."""

import pytest
import torch

from leantrain_head import _counting
from leantrain_head._fused import schedules
from tiny_models import assert_same_step, batch_of, chunked_copy, tiny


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


@pytest.fixture
def events(monkeypatch):
    """Lets the CPU act as a device that the host runs ahead of, and lists the sweeps and the waits."""

    def logged(name, function):
        return lambda *args, **options: (log.append(name), function(*args, **options))[1]

    log = []
    monkeypatch.setattr(_counting, "runs_ahead", lambda device: True)
    monkeypatch.setattr(_counting._OnItsWay, "wait", logged("wait", _counting._OnItsWay.wait))
    monkeypatch.setattr(schedules, "blank_summary", logged("sweep", schedules.blank_summary))
    return log


def test_the_sweep_is_queued_before_the_true_count_is_awaited(events):
    reference, batch = tiny(), batch_of()
    batch["labels"][:, 0] = 1
    chunked_copy(reference)(**batch).loss.backward()
    assert events == ["wait", "sweep", "wait"]  # the first for labels that were counted before the blocks


@pytest.mark.parametrize("drops", [0, 5])
def test_a_loss_that_counts_other_tokens_is_exact_and_guessed_wrongly_only_once(events, drops):
    def loss_function(logits, labels, **_):
        labels = labels.where(torch.arange(labels.shape[1]) >= drops, -100)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    reference, batch = tiny(), batch_of()
    reference.loss_function, batch["labels"][:, :5] = loss_function, 1
    assert_same_step(model := chunked_copy(reference), reference, batch)
    assert events.count("sweep") > 1
    events.clear()
    model(**batch)
    assert events.count("sweep") == 1


def test_a_bad_label_is_named_also_after_a_guess(events):
    batch = batch_of()
    batch["labels"][0, -1] = 10**6
    with pytest.raises(IndexError, match="target holds 1000000"):
        chunked_copy(tiny())(**batch)
