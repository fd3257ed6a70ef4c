"""chunk_trainer under transformers' own Trainer, and the warning of a head that is bypassed."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers

from leantrain_head import FullLogitsWarning, chunk_head, chunk_trainer, linear_cross_entropy, unchunk_head
from tiny_models import batch_of, tiny
from trl_runs import CHUNK_BYTES, QUIET, SHORT, assert_same_run


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output, loss = model(inputs["input_ids"]), 0
        for logits, labels in zip(output.logits, inputs["labels"], strict=True):
            logits = logits[:-1].clone().float().div_(0.8)
            loss = loss + F.cross_entropy(logits, labels[1:]) + logits.topk(3).values.mean() + logits.mean()
        some = output.logits.index_select(0, torch.tensor([2, 0])).narrow(1, -30, 20)
        loss = loss + some.select(0, 1).logsumexp(-1).mean() + some[[1]].nansum() / 1000
        return (loss, output) if return_outputs else loss


def trainer_of(folder, kind=transformers.Trainer, **options):
    torch.manual_seed(0)
    rows = [{name: tensor[0] for name, tensor in batch_of().items()} for _ in range(8)]
    args = transformers.TrainingArguments(str(folder), **QUIET | SHORT | options)
    return kind(tiny(), args, train_dataset=rows, eval_dataset=rows)


@pytest.mark.parametrize(
    "options",
    [{"gradient_accumulation_steps": 2}, {"label_smoothing_factor": 0.1}, {"kind": OwnLoss}],
    ids=str,
)
def test_weights_and_metrics_are_those_of_the_unmodified_trainer(tmp_path, options):
    assert_same_run(lambda: trainer_of(tmp_path, **options))


def test_after_accelerate_has_wrapped_the_forward(tmp_path):
    def evaluated():
        trainer = trainer_of(tmp_path, bf16=True, max_steps=1)
        trainer.evaluate()
        assert "forward" in vars(trainer.model)
        return trainer

    assert_same_run(evaluated, tolerance=2e-2)


def test_refusals(tmp_path):
    with pytest.raises(TypeError, match="call chunk_head"):
        chunk_trainer(tiny())
    trainer = trainer_of(tmp_path)
    with pytest.raises(ValueError, match="chunk_bytes"):
        chunk_trainer(trainer, chunk_bytes=1)
    trainer.args.use_liger_kernel = True
    with pytest.raises(NotImplementedError, match="use_liger_kernel"):
        chunk_trainer(trainer)


def by_hand(model, batch, project):
    hidden = model.model(batch["input_ids"]).last_hidden_state
    F.cross_entropy(project(hidden).flatten(0, 1), batch["labels"].flatten()).backward()


def reads_the_weight(model, batch):
    by_hand(model, batch, lambda hidden: hidden @ model.lm_head.weight.T)


def holds_the_weight(model, batch):
    by_hand(model, batch, lambda hidden, weight=model.lm_head.weight: hidden @ weight.T)


def calls_the_head(model, batch):
    by_hand(model, batch, model.lm_head)


def frozen():
    model = tiny()
    model.lm_head.requires_grad_(False)
    return model


def tied():
    return tiny(tie_word_embeddings=True)


@pytest.mark.parametrize(
    "copied", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@pytest.mark.parametrize(
    ("make", "step"),
    [(tiny, holds_the_weight), (tied, reads_the_weight), (frozen, reads_the_weight), (tied, calls_the_head)],
)
def test_a_bypassed_head_warns_once(make, step, copied):
    model, batch = copied(chunk_head(make())), batch_of()
    kind = type(model.lm_head)
    model(**batch).loss.backward()
    with pytest.warns(FullLogitsWarning, match="chunk_head does nothing.*linear_cross_entropy") as caught:
        [step(model, batch) for _ in range(2)]
    assert len(caught) == 1
    assert type(model.lm_head) is kind


@pytest.mark.parametrize("make", [tiny, tied, frozen])
def test_other_uses_of_the_body_do_not_warn(make):
    model, batch = chunk_head(make(), chunk_bytes=CHUNK_BYTES), batch_of()
    body = lambda: model.model(batch["input_ids"]).last_hidden_state  # noqa: E731
    with warnings.catch_warnings():
        warnings.simplefilter("error", FullLogitsWarning)
        body().sum().backward()
        model(**batch).loss.backward()
        (model(**batch).loss + body().sum()).backward()
        linear_cross_entropy(body(), model.lm_head.weight, batch["labels"]).backward()
        with torch.no_grad():
            body() @ model.lm_head.weight.T
        body()
        reads_the_weight(unchunk_head(model), batch)
    assert type(model.lm_head) is torch.nn.Linear
    assert not model.model._forward_hooks
