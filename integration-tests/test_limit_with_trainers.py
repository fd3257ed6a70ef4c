"""limit_memory under unmodified trainers: within the budget, and with the plain run's weights."""

import functools

import pytest
import torch
import transformers

from leantrain_sac import Policy, apply_policy, limit_memory, memory_report
from leantrain_sac._planning.memory import MemoryMeter
from limited_runs import CLASSES, ids_of, llama, other_tensors, own_loss
from small_llama import tokenizer_of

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
        gradient_checkpointing=hasattr(model, "_governor"),
        **options,
    )
    transformers.Trainer(model, args, train_dataset=rows(), eval_dataset=rows([50, 128])).train()


def sft_trainer(model, folder):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    plain = {} if hasattr(model, "_governor") else {"activation_checkpointing": False}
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
    with MemoryMeter(torch.device("cpu")).running() as meter:
        torch.manual_seed(0)
        model, blocks = make()
        transform(model, blocks, others)
        trainer(model)
    return meter.peaks[0], model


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


@pytest.mark.repeat(when=lambda trainer: trainer in (lightning_trainer, accelerate_loop))
@pytest.mark.parametrize("trainer", [transformers_trainer, sft_trainer, lightning_trainer, accelerate_loop])
def test_a_language_model(trainer, tmp_path):
    layers = 8 if trainer is sft_trainer else 4  # or TRL's own tiles of logits would be all of the peak
    assert_fits_and_trains_alike(
        functools.partial(llama, layers), functools.partial(trainer, folder=tmp_path)
    )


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
    if hasattr(model, "_governor") and hasattr(model, "enable_gradient_checkpointing"):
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
