"""Whole runs of small real models, with each step's peak from the allocator's own events."""

import gc
from typing import NamedTuple

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from devices import DEVICE, IS_SIMULATED
from leantrain_sac import Policy, apply_policy, limit_memory, memory_report
from leantrain_sac._memory.objects import torch_objects
from leantrain_sac._memory.peak import PeakMeter
from sac_models import stack

# These runs are far too small for a real GPU's allocator.
HERE = DEVICE if IS_SIMULATED else torch.device("cpu")
CLASSES = 211
RAGGED = [(2, length) for length in (60, 64, 20, 64, 33, 50, 64, 20, 190, 64, 45, 20)]


def llama(layers=4, **overrides):
    sizes = {"hidden_size": 32, "intermediate_size": 112, "num_attention_heads": 4, "vocab_size": CLASSES}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes | {"use_cache": False} | overrides)
    model = transformers.LlamaForCausalLM(config).to(HERE)
    return model, model.model.layers


def gpt2():
    """With dropout, and attention whose memory grows with the square of the length."""
    config = transformers.GPT2Config(
        vocab_size=CLASSES,
        n_embd=32,
        n_layer=4,
        n_head=4,
        use_cache=False,
        attn_implementation="eager",
        bos_token_id=0,
        eos_token_id=0,
    )
    model = transformers.GPT2LMHeadModel(config).to(HERE)
    return model, model.transformer.h


def mixture():
    config = transformers.MixtralConfig(
        vocab_size=CLASSES,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        use_cache=False,
    )
    model = transformers.MixtralForCausalLM(config).to(HERE)
    return model, model.model.layers


def own_model():
    blocks = stack(5, 32, dropout=0.1)
    model = torch.nn.Sequential(torch.nn.Embedding(CLASSES, 32), blocks, torch.nn.Linear(32, CLASSES))
    return model.to(HERE), blocks


def ids_of(shape):
    return torch.randint(CLASSES, shape, generator=torch.Generator().manual_seed(shape[1])).to(HERE)


def own_loss(model, shape):
    """Outside the model, as in most loops."""
    ids = ids_of(shape)
    output = model(ids)
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), ids.flatten())


def other_tensors():
    """The bytes that earlier tests have left in this process, which a budget counts too."""
    gc.collect()
    if IS_SIMULATED:
        return torch.accelerator.memory_allocated()
    tensors = [item for item in torch_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [t.grad for t in tensors if isinstance(t, torch.nn.Parameter) and type(t.grad) is torch.Tensor]
    real = [
        t for t in tensors if t.is_cpu and torch._C._has_storage(t) and not torch._is_functional_tensor(t)
    ]
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in real})


class Outcome(NamedTuple):
    peaks: list  # of each step, with the weights and all else that the run made
    losses: list
    model: torch.nn.Module


def train(
    make,
    shapes,
    budget=None,
    *,
    loss=own_loss,
    optimizer=torch.optim.AdamW,
    accumulate=1,
    before=None,
    wrap=lambda model: model,
):
    """`budget` is bytes beside the other tensors, "floor" for every block recomputed, or None."""
    others, losses = other_tensors(), []
    with PeakMeter(HERE).running() as meter:
        torch.manual_seed(0)
        model, blocks = make()
        if budget == "floor":
            apply_policy(blocks, Policy())
        elif budget is not None:
            limit_memory(model, blocks, others + budget)
        wrapper = wrap(model)
        stepper = optimizer([p for p in wrapper.train().parameters() if p.requires_grad], 1e-3)
        for index, shape in enumerate(shapes):
            meter.mark()
            if before is not None:
                before(model, index)
            (value := loss(wrapper, shape)).backward()
            losses.append(value.item())
            if (index + 1) % accumulate == 0:
                stepper.step()
                stepper.zero_grad()
    steps = meter.intervals[1:]
    peaks = [step.peak for step in steps]
    if torch.distributed.is_initialized() and not IS_SIMULATED:
        # The profiler misses what gloo's threads free. In truth each step but the first starts at one level.
        steady = min(step.start for step in steps[1:])
        peaks = [step.peak - max(0, step.start - steady) for step in steps]
    return Outcome(peaks, losses, model)


def budget_between(share, make, shapes, **options):
    """So far from the peak with every block recomputed to the plain one. Also the plain run's losses."""
    floor, plain = (train(make, shapes, budget, **options)[:2] for budget in ("floor", None))
    return int(max(floor[0]) + share * (max(plain[0]) - max(floor[0]))), plain[1]


def lora():
    model, blocks = llama()
    config = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1)
    return peft.get_peft_model(model, config), blocks


def with_autocast(model, shape):
    with torch.autocast(HERE.type, torch.bfloat16):
        return own_loss(model, shape)


def two_passes(model, shape):
    """As DPO, with the rejected answers in another length."""
    return own_loss(model, shape) - own_loss(model, (shape[0], 10 + shape[1] * 7 % 60)) / 2


def with_labels_and_padding(model, shape):
    ids, mask = ids_of(shape), torch.ones(shape, dtype=torch.int64, device=HERE)
    mask[0, shape[1] - shape[1] % 2 * 3 :] = 0  # the blocks get a mask only at odd lengths
    return model(input_ids=ids, attention_mask=mask, labels=ids).loss


def assert_fits_and_is_exact(make, shapes, share, **options):
    budget, losses = budget_between(share, make, shapes, **options)
    outcome = train(make, shapes, budget, **options)
    assert max(outcome.peaks) <= budget, memory_report(outcome.model)
    report = memory_report(outcome.model)
    # Tiles sum a weight's gradient in another order. All else is exact to the bit.
    tolerance = 2e-3 if options.get("loss") is with_autocast else 1e-5
    assert outcome.losses == (
        pytest.approx(losses, rel=tolerance) if any(row.tiled for row in report.rows) else losses
    )
    return report
