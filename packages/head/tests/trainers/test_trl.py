"""chunk_trainer under real TRL trainers, beside the unmodified ones."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from head_reference import gemm_flops
from leantrain_head import FullLogitsWarning, chunk_head, chunk_trainer, chunked_logprobs, unchunk_trainer
from processes import on_ranks
from tiny_models import CLASSES, LINEAR_HEADS, Normalised, batch_of, tiny, with_head
from trl_runs import CHUNK_BYTES, assert_same_run, build

trl = pytest.importorskip("trl", minversion="1.17")
LORA = {"target_modules": ["q_proj", "v_proj"]}


@pytest.mark.repeat(when=lambda kind, lora: kind in ("KTO", "RLOO") or (lora is not None and kind != "DPO"))
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "GRPO", "RLOO"])
def test_weights_and_metrics_are_those_of_the_unmodified_trainer(kind, lora):
    options = {"temperature": 0.7} if kind in ("GRPO", "RLOO") else {}
    assert_same_run(lambda: build(kind, lora=lora, **options))


def own_loss(outputs, labels, num_items_in_batch):
    """By rows, as people write it to save memory."""
    rows = outputs.logits[:, :-1].div_(0.9).unbind()
    picked = torch.stack([row for row in torch.stack(rows)])[labels[:, 1:] != -100]  # noqa: C416
    return (
        F.cross_entropy(picked.float(), labels[:, 1:][labels[:, 1:] != -100])
        + 0.1 * picked.max(-1).values.mean()
    )


OPTIONS = {
    "accumulation": ("SFT", {"gradient_accumulation_steps": 2, "loss_type": "dft"}),
    "smoothing": ("SFT", {"label_smoothing_factor": 0.1}),
    "own loss": ("SFT", {"arguments": {"compute_loss_func": own_loss}}),
    "head in modules_to_save": ("SFT", {"lora": LORA | {"modules_to_save": ["lm_head"]}}),
    "weighting": ("DPO", {"use_weighting": True, "ld_alpha": 0.5}),
    "entropy bonus": ("GRPO", {"entropy_coef": 0.5}),
}


@pytest.mark.repeat(when=lambda name: name in ("accumulation", "smoothing", "head in modules_to_save"))
@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    kind, options = OPTIONS[name]
    assert_same_run(lambda: build(kind, **options))


def test_mixed_precision_reaches_the_reference_model():
    assert_same_run(lambda: build("DPO", bf16=True, max_steps=1), tolerance=2e-2)


@pytest.mark.repeat(when=lambda kind: kind in ("multiplied", "divided", "biased"))
@pytest.mark.parametrize("kind", ["soft-capped", "multiplied", "divided", "biased", "auxiliary loss"])
def test_heads_that_trl_guesses_rightly(kind):
    model = tiny(LINEAR_HEADS[kind][0], **LINEAR_HEADS[kind][1])
    assert_same_run(lambda: build("SFT", model))


def scaled_by_a_hook():
    model = tiny()
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * 3)
    return model


@pytest.mark.parametrize(
    ("make", "lora", "reason"),
    [
        (scaled_by_a_hook, None, "scales them by 3, not by 1"),
        (lambda: with_head(Normalised), None, "another way"),
        (tiny, {"target_modules": ["q_proj", "lm_head"]}, "as by an adapter"),
        (lambda: tiny("roberta", is_decoder=True), None, "changes the hidden states"),
    ],
)
def test_where_trl_guesses_wrongly_the_models_own_forward_counts(make, lora, reason):
    trainer, batch = build("SFT", make()), batch_of()
    if lora:
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(init_lora_weights=False, **lora), trainer.model)
    model = trainer.model.eval()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = model(**batch).loss
    chunk_trainer(trainer, chunk_bytes=CHUNK_BYTES)
    with pytest.warns(UserWarning, match=reason) as caught:
        losses = [model(**batch, fused_lm_head=True).loss for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(
        *[(loss, torch.autograd.grad(loss, trained)) for loss in (losses[1], expected)], rtol=1e-4, atol=1e-5
    )


def test_a_frozen_head_takes_two_gemms_and_none_for_prompts():
    trainer = chunk_trainer(build("SFT", tiny(num_hidden_layers=0)), chunk_bytes=CHUNK_BYTES)
    trainer.model.lm_head.requires_grad_(False)
    batch = batch_of()
    flops = gemm_flops(lambda: trainer.model(**batch, fused_lm_head=True).loss.backward())
    assert flops == pytest.approx(
        2 * 2 * (batch["labels"][:, 1:] != -100).sum().item() * 16 * CLASSES, rel=0.001
    )


def test_it_changes_one_trainer_and_can_be_undone():
    from trl.trainer import utils

    trainer, other, batch = build("DPO", chunk_head(tiny())), build("DPO"), batch_of()
    before = dict(vars(utils)), [vars(each.model)["forward"] for each in (trainer, other)]
    chunk_trainer(chunk_trainer(trainer), chunk_bytes=CHUNK_BYTES)
    assert type(trainer.ref_model(batch["input_ids"]).logits) is not torch.Tensor
    assert type(other.model(batch["input_ids"]).logits) is torch.Tensor
    unchunk_trainer(trainer)
    assert before == (dict(vars(utils)), [vars(each.model)["forward"] for each in (trainer, other)])
    assert type(trainer.model) is type(trainer.ref_model) is type(other.model)
    assert type(trainer.model(batch["input_ids"]).logits) is torch.Tensor
    trainer.train()


def test_a_copy_uses_its_own_weights():
    model, batch = chunk_trainer(build("SFT")).model, batch_of()
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.zero_()
    for loss in (twin(**batch, fused_lm_head=True).loss, twin(**batch).loss):
        assert loss.item() == pytest.approx(torch.tensor(CLASSES).log().item())


def test_a_model_that_goes_from_one_trainer_to_the_next():
    first = chunk_trainer(build("SFT", bf16=True), chunk_bytes=CHUNK_BYTES)
    first.train()
    batch, model = batch_of(), first.model
    second = trl.SFTTrainer(
        model, first.args, train_dataset=first.train_dataset, processing_class=first.processing_class
    )
    with pytest.warns(FullLogitsWarning, match="chunk_trainer"):
        model(**batch, fused_lm_head=True).loss.backward()
    chunk_trainer(second)
    expected = chunked_logprobs(model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:])
    torch.testing.assert_close(model(**batch, fused_lm_head=True).log_probs, expected)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_chunk_head_alone_warns_once(lora):
    trainer = build("SFT", chunk_head(tiny(tie_word_embeddings=True)), lora=lora)
    with pytest.warns(FullLogitsWarning, match=r"call chunk_trainer\(trainer\)") as caught:
        trainer.train()
    assert len([each for each in caught if each.category is FullLogitsWarning]) == 1


def distilling(base):
    return type("GKDTrainer", (base,), {"__module__": "trl.experimental.gkd"})


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("GRPO", {"cast_lm_head_to_fp32": True}, "cast_lm_head_to_fp32"),
        ("SFT", {"base": distilling}, "GKDTrainer"),
    ],
)
def test_what_goes_another_way_is_refused_by_name(kind, options, name):
    trainer = build(kind, **options)
    with pytest.raises(NotImplementedError, match=name):
        chunk_trainer(trainer)
    assert type(trainer.model) is type(tiny())


def test_a_fused_call_with_more_to_it_is_refused():
    trainer = build("DPO")
    trainer.ref_model.forward.__func__.__kwdefaults__["tree_mask"] = None
    with pytest.raises(NotImplementedError, match=f"TRL {trl.__version__}.*tree_mask"):
        chunk_trainer(trainer)
    assert type(trainer.model) is type(tiny())
    with pytest.raises(NotImplementedError, match="support_ids"):
        chunk_trainer(build("SFT")).model(**batch_of(), fused_lm_head=True, support_ids=torch.zeros(1))


@pytest.mark.repeat
@on_ranks()
def test_two_ranks():
    place = {
        "RANK": torch.distributed.get_rank(),
        "LOCAL_RANK": torch.distributed.get_rank(),
        "WORLD_SIZE": 2,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (place | {"MASTER_ADDR": "localhost", "OMP_NUM_THREADS": 1}).items():
            patch.setenv(name, str(value))
        try:
            trainer = assert_same_run(lambda: build("DPO", ddp_backend="gloo"))
            assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        finally:
            sys.modules["accelerate.state"].AcceleratorState._reset_state(reset_partial_state=True)


OLD_TRL = """
from transformers import PreTrainedModel
from transformers.utils import import_utils

# Two things that transformers had in this TRL's day.
PreTrainedModel.warnings_issued = {}
present = import_utils._is_package_available
import_utils._is_package_available = lambda name, return_version=False: (
    present(name, True) if return_version else present(name)[0]
)
import trl.import_utils

import_utils._is_package_available = present
import trl_runs

assert trl.__version__.startswith("0.")
for kind, options in (("SFT", {}), ("DPO", {}), ("DPO", {"bf16": True, "max_steps": 1}), ("GRPO", {})):
    trl_runs.assert_same_run(lambda: trl_runs.build(kind, **options), tolerance=2e-2 if options else 2e-4)
"""


@pytest.mark.repeat
def test_a_trl_that_reads_the_logits():
    folder = Path(sys.prefix, "old-trl")
    if not folder.exists():
        pytest.skip("needs the older TRL that `nox -s tests` installs")
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[1])])
    process = subprocess.run(
        [sys.executable, "-c", OLD_TRL], env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
