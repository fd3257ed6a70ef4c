"""limit_memory under unmodified trainers: within the budget, and with the plain run's weights."""

import functools
import gc
import os
import unittest.mock

import peft
import pytest
import torch
import transformers

from leantrain_sac import Policy, apply_policy, limit_memory, memory_report
from leantrain_sac._memory.peak import PeakMeter
from limited_runs import CLASSES, budget_between, ids_of, llama, other_tensors, own_loss, train
from processes import on_ranks
from small_llama import quantised, tokenizer_of

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
LENGTHS = (120, 128, 40, 128, 90, 128, 40, 128, 60, 128, 128, 40)


def rows(lengths=LENGTHS):
    return [dict.fromkeys(("input_ids", "labels"), ids_of((1, length))[0].tolist()) for length in lengths]


def arguments(folder, kind=transformers.TrainingArguments, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no", "bf16": False}
    return kind(str(folder), **quiet | {"per_device_train_batch_size": 1, "num_train_epochs": 1} | options)


def transformers_trainer(model, folder):
    """Accumulates, evaluates, saves, and switches checkpointing on."""
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 3, "save_steps": 3}
    args = arguments(
        folder,
        gradient_accumulation_steps=2,
        per_device_eval_batch_size=1,
        gradient_checkpointing=hasattr(model, "_budget_controller"),
        **options,
    )
    transformers.Trainer(model, args, train_dataset=rows(), eval_dataset=rows([50, 128])).train()


def resumed_trainer(model, folder):
    """Its first step finds the optimizer's state there already."""
    options = {"save_strategy": "steps", "save_steps": 3}
    transformers.Trainer(model, arguments(folder, max_steps=3, **options), train_dataset=rows()).train()
    gc.collect()
    trainer = transformers.Trainer(model, arguments(folder), train_dataset=rows())
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3"))
    assert trainer.state.global_step == len(LENGTHS)


def sft_trainer(model, folder):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    plain = {} if hasattr(model, "_budget_controller") else {"activation_checkpointing": False}
    args = arguments(folder, trl.SFTConfig, **plain)
    assert args.activation_checkpointing == (not plain)
    data = datasets.Dataset.from_list([{"input_ids": row["input_ids"]} for row in rows()])
    trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer_of(CLASSES)).train()


def lightning_trainer(model, folder):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def training_step(self, length):
            return own_loss(self.model, (1, int(length)))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    (task := Task()).model = model
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, precision="bf16-mixed", **options)
    trainer.fit(task, torch.utils.data.DataLoader(LENGTHS))


def accelerate_loop(model, folder):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for length in LENGTHS:
        with accelerator.accumulate(model):
            accelerator.backward(own_loss(model, (1, length)))
            optimizer.step()
            optimizer.zero_grad()


def run(make, trainer, transform=lambda *_: None):
    """The peak of the whole run, and the model at its end."""
    others = other_tensors()
    with PeakMeter(torch.device("cpu")).running() as meter:
        torch.manual_seed(0)
        model, blocks = make()
        transform(model, blocks, others)
        trainer(model)
    return meter.intervals[0].peak, model


def assert_fits_and_trains_alike(make, trainer):
    floor = run(make, trainer, lambda model, blocks, _: apply_policy(blocks, Policy()))[0]
    plain, expected = run(make, trainer)
    budget = floor + (plain - floor) * 2 // 3
    peak, model = run(
        make, trainer, lambda model, blocks, others: limit_memory(model, blocks, others + budget)
    )
    report = memory_report(model)
    assert floor < peak <= budget, str(report)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert any(row.recomputed == 0 for row in report.rows), str(report)


@pytest.mark.repeat(when=lambda trainer: trainer is not transformers_trainer)
@pytest.mark.parametrize(
    "trainer", [transformers_trainer, resumed_trainer, sft_trainer, lightning_trainer, accelerate_loop]
)
def test_a_language_model(trainer, tmp_path):
    layers = 8 if trainer is sft_trainer else 4  # or TRL's own tiles of logits would be all of the peak
    assert_fits_and_trains_alike(
        functools.partial(llama, layers), functools.partial(trainer, folder=tmp_path)
    )


@pytest.mark.repeat
def test_a_language_model_with_qlora(tmp_path):
    def make():
        model, blocks = llama(hidden_size=64, intermediate_size=192)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], lora_dropout=0.1)
        return peft.get_peft_model(quantised(model), config), blocks

    assert_fits_and_trains_alike(make, functools.partial(sft_trainer, folder=tmp_path))


@pytest.mark.repeat
@pytest.mark.parametrize("version", [2, 1])
@on_ranks()
def test_the_fsdp_and_the_checkpoints_that_accelerate_applies_for_a_trainer(version):
    accelerate = pytest.importorskip("accelerate")

    def prepare(model):
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=version,
            auto_wrap_policy="transformer_based_wrap",
            activation_checkpointing=hasattr(model, "_budget_controller"),
            cpu_ram_efficient_loading=False,
            sync_module_states=False,
        )
        launch = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2") | {"OMP_NUM_THREADS": "1"}
        with unittest.mock.patch.dict(os.environ, launch, RANK=str(rank), LOCAL_RANK=str(rank)):
            accelerator = accelerate.Accelerator(cpu=True)
        # Accelerate chooses FSDP only where there is a GPU.
        vars(accelerator.state).update(distributed_type=accelerate.DistributedType.FSDP, fsdp_plugin=plugin)
        accelerate.PartialState().device = accelerator.state.device = torch.device("cpu")  # not "cpu:0"
        return accelerator.prepare(model, torch.optim.SGD(model.parameters()))[0]

    rank = torch.distributed.get_rank()
    shapes = [(8, length) for length in LENGTHS[:8][:: 1 - 2 * rank]]
    try:
        budget, losses = budget_between(0.4, llama, shapes, wrap=prepare)
        outcome = train(llama, shapes, budget, wrap=prepare)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert {"CheckpointWrapper", "FullyShardedDataParallel" if version == 1 else "FSDPCheckpointWrapper"} & {
        type(module).__name__ for module in outcome.model.modules()
    }
    assert max(outcome.peaks) <= budget, f"{budget} {outcome.peaks} {memory_report(outcome.model)}"
    assert outcome.losses == losses
    assert any(row.plain == 4 for row in memory_report(outcome.model).rows)


def vision_transformer():
    config = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=4, num_attention_heads=4, intermediate_size=128, image_size=32,
        patch_size=4, hidden_dropout_prob=0.1,
    )  # fmt: skip
    model = transformers.ViTForImageClassification(config)
    blocks = [module for module in model.modules() if type(module).__name__ == "ViTLayer"]
    return model, blocks


def diffusion_transformer():
    model = pytest.importorskip("diffusers").DiTTransformer2DModel(
        2, 16, num_layers=4, sample_size=16, num_embeds_ada_norm=10
    )
    return model, model.transformer_blocks


def image_loop(model):
    optimizer = torch.optim.AdamW(model.train().parameters())
    if hasattr(model, "_budget_controller") and hasattr(model, "enable_gradient_checkpointing"):
        model.enable_gradient_checkpointing()
    for count in (8, 8, 2, 8, 8, 2, 8):
        classes = torch.arange(count) % 2
        if hasattr(model, "transformer_blocks"):
            model(torch.randn(count, 4, 16, 16), classes, classes).sample.square().mean().backward()
        else:
            model(torch.randn(count, 3, 32, 32), labels=classes).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.repeat(when=lambda make: make is diffusion_transformer)
@pytest.mark.parametrize("make", [vision_transformer, diffusion_transformer])
def test_a_model_of_images(make):
    assert_fits_and_trains_alike(make, image_loop)
