"""chunk_trainer together with a memory limit, compiled blocks and sharding, under TRL."""

import pytest
import torch

from leantrain_compile import compile_model, compile_report
from leantrain_head import chunk_trainer
from leantrain_sac import limit_memory, memory_report
from processes import on_ranks
from tiny_models import batch_of, tiny
from trl_runs import CHUNK_BYTES, assert_same_run, build, train

pytest.importorskip("trl", minversion="1.17")
pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
STEPS = {
    "chunk": lambda trainer: chunk_trainer(trainer, chunk_bytes=CHUNK_BYTES),
    "limit": lambda trainer: limit_memory(trainer.model, trainer.model.model.layers, "1GiB"),
    "compile": lambda trainer: compile_model(trainer.model, backend="aot_eager"),
}


def two_layers():
    torch.manual_seed(0)
    return tiny(num_hidden_layers=2)


@pytest.mark.repeat
@pytest.mark.parametrize("order", ["chunk limit", "limit chunk"])
def test_with_a_limit(order):
    def change(trainer):
        for name in order.split():
            STEPS[name](trainer)

    trainer = assert_same_run(lambda: build("DPO", two_layers()), change=change)
    assert memory_report(trainer.model).rows


@pytest.mark.repeat
@pytest.mark.parametrize("order", ["compile limit chunk", "chunk compile"])
def test_with_compiled_blocks(order):
    reference, trainer = build("SFT", two_layers()), build("SFT", two_layers())
    expected = train(reference)[0]
    for name in order.split():
        STEPS[name](trainer)
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), expected, rtol=2e-4, atol=5e-5)
    assert all(runs.compiled > 0 for runs in compile_report(trainer.model).blocks.values())


@pytest.mark.repeat
def test_with_the_whole_model_in_one_graph():
    trainer, batch = build("SFT", activation_checkpointing=False), batch_of()
    parameters = list(trainer.model.parameters())

    def step(model):
        output = model(**batch, fused_lm_head=True)
        return output.loss, output.entropy, torch.autograd.grad(output.loss, parameters)

    expected = step(trainer.model)
    compiled = torch.compile(STEPS["chunk"](trainer).model, backend="aot_eager")
    torch.testing.assert_close(step(compiled), expected, rtol=1e-4, atol=1e-5)


@on_ranks()
def test_the_fused_call_of_a_sharded_model():
    from torch.distributed.fsdp import fully_shard

    reference, batch = two_layers(), batch_of()
    reference(**batch).loss.backward()
    for head_alone in (False, True):
        trainer = build("SFT", two_layers())
        model = STEPS["chunk"](trainer).model
        for unit in (*model.model.layers, *[model.lm_head] * head_alone, model):
            fully_shard(unit)
        model(**batch, fused_lm_head=True).loss.backward()
        gradients = [parameter.grad.full_tensor() for parameter in model.parameters()]
        torch.testing.assert_close(
            gradients, [each.grad for each in reference.parameters()], rtol=1e-4, atol=1e-5
        )
