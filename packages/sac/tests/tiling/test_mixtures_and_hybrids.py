"""Experts, eager attention and scans in tiles: plain gradients, in memory that grows with the length."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from leantrain_sac import Policy, apply_policy, limit_memory, measure_peak, memory_report, remove_policy
from leantrain_sac._tiling.registry import findings_in
from limited_runs import CLASSES, HERE, gpt2, ids_of, other_tensors
from modern_models import FAMILIES, family, gemm_flops, with_lora_on_the_experts

pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning")
TILED = Policy(tiles=16)
TILED_MODULES = {
    "qwen3_moe": {"mlp.experts"},
    "mixtral": {"mlp.experts"},
    "gpt_oss": {"mlp.experts", "self_attn"},
    "gemma2": {"self_attn"},
    "deepseek_v3": {"mlp.experts", "mlp.shared_experts", ""},
    "qwen3_5_text": {"linear_attn"},
    "granitemoehybrid": {"block_sparse_moe.experts", "mamba"},
    "jamba": {"feed_forward.experts", "mamba"},
}


def tiled_in(blocks):
    return {
        path for block in blocks for path, each in findings_in(block).items() if not isinstance(each, str)
    }


def step(model, shape=(2, 150), **inputs):
    model.zero_grad()
    (loss := model(ids := ids_of(shape), labels=ids, **inputs).loss).backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(actual, expected, tolerance=1e-4):
    assert actual[1].keys() == expected[1].keys()
    torch.testing.assert_close(actual[0], expected[0], rtol=tolerance, atol=0)
    floor = 1e-2 * max(each.norm() for each in expected[1].values())
    for name, gradient in expected[1].items():
        assert (actual[1][name] - gradient).norm() <= tolerance * (gradient.norm() + floor), name


def tiled_copy(model):
    model = copy.deepcopy(model)
    blocks = next(each for name, each in model.named_modules() if name.endswith("model.layers"))
    apply_policy(blocks, TILED)
    return model, blocks


@pytest.mark.parametrize("kind", FAMILIES)
def test_plain_gradients(kind):
    plain, _ = family(kind)
    model, blocks = tiled_copy(plain)
    inputs = {"output_router_logits": True} if kind in ("qwen3_moe", "mixtral", "gpt_oss") else {}
    assert_same(step(model, **inputs), step(plain, **inputs))
    assert tiled_in(blocks) >= TILED_MODULES[kind]


@pytest.mark.any_device
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.repeat(when=lambda implementation, lora, kind: (kind == "gpt_oss") != lora)
def test_each_implementation_of_the_experts(implementation, lora, kind):
    plain, _ = family(kind, experts_implementation=implementation, num_hidden_layers=1)
    plain = with_lora_on_the_experts(plain) if lora else plain
    model, blocks = tiled_copy(plain)
    assert_same(step(model, (2, 20)), step(plain, (2, 20)))
    assert "mlp.experts" in tiled_in(blocks)


@pytest.fixture(scope="module")
def experts():
    torch.manual_seed(0)
    block = nn.Sequential(
        family("gpt_oss", num_hidden_layers=1, experts_implementation="eager")[1][0].mlp.experts
    ).double()
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.2)
    tiled = copy.deepcopy(block)
    apply_policy([tiled], Policy(tiles=5))
    return block[0], tiled[0]


@settings(max_examples=25)
@given(
    st.integers(1, 70), st.integers(1, 3), st.lists(st.integers(0, 7), min_size=1, max_size=8), st.booleans()
)
def test_any_routing_even_to_few_experts_or_twice_to_one(experts, tokens, top_k, used, twice):
    inputs = (
        torch.randn(tokens, 32).double().requires_grad_(),
        torch.rand(tokens, top_k).double().requires_grad_(),
    )
    chosen = torch.tensor(used)[torch.randint(len(used), (tokens, top_k))]

    def gradients(module):
        loss = module(inputs[0], chosen, routing_weights=inputs[1]).sin().sum()
        found = torch.autograd.grad(loss, [*inputs, *module.parameters()], create_graph=twice)
        return torch.autograd.grad(sum(each.square().sum() for each in found), inputs) if twice else found

    torch.testing.assert_close(*map(gradients, experts))


class Sizes(TorchDispatchMode):
    """Notes the sizes of each result, in rising order."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not op.is_view:
            self.shapes.append(tuple(sorted(result.shape)))
        return result


def test_a_stack_of_gradients_is_made_once_and_for_lora_never():
    plain, _ = family("mixtral", num_local_experts=8, num_hidden_layers=1)
    for model, most in ((tiled_copy(plain)[0], 2), (tiled_copy(with_lora_on_the_experts(plain))[0], 0)):
        step(model)
        with Sizes() as sizes:
            step(model)
        assert sizes.shapes.count((8, 32, 224)) <= most
        assert (1, 32, 224) in sizes.shapes or not most


def test_lora_on_experts_adds_few_flops_and_saves_as_pefts_own(tmp_path):
    plain, _ = family("qwen3_moe", hidden_size=128, moe_intermediate_size=96, num_hidden_layers=1)
    frozen = peft.get_peft_model(copy.deepcopy(plain), peft.LoraConfig(r=4, target_modules=["q_proj"]))
    adapted = with_lora_on_the_experts(copy.deepcopy(plain), r=4)
    models = [tiled_copy(each)[0] for each in (adapted, frozen)]
    ours, without = ([step(model), gemm_flops(lambda model=model: step(model))][1] for model in models)
    assert without < ours <= 1.15 * without
    models[0].save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(plain, tmp_path, is_trainable=True)
    assert_same(step(models[0]), step(loaded))


def test_adapters_that_are_several_disabled_or_merged():
    plain = with_lora_on_the_experts(family("mixtral", num_hidden_layers=1)[0])
    model, ids = tiled_copy(plain)[0], ids_of((2, 150))

    def logits(model):
        with model.disable_adapter():
            without = model(ids).logits
        model.merge_adapter()
        merged = model(ids).logits
        model.unmerge_adapter()
        return without, merged, model(ids).logits

    torch.testing.assert_close(logits(model), logits(plain), rtol=1e-3, atol=1e-3)


class Limited(nn.Module):
    def __init__(self, most):
        super().__init__()
        self.stack, self.most = nn.Parameter(torch.randn(4, 16, 16)), most

    def forward(self, tokens, chosen, weights):
        out = torch.zeros_like(tokens)
        for expert, weight in enumerate(self.stack):
            rows, places = (chosen == expert).nonzero()[: self.most(len(tokens))].T
            out = out.index_add(0, rows, tokens[rows] @ weight * weights[rows, places, None])
        return out


@pytest.mark.parametrize(
    ("most", "is_tiled"), [(lambda n: None, True), (lambda n: 200, False), (lambda n: max(64, n // 2), False)]
)
def test_experts_with_a_capacity_stay_whole(most, is_tiled):
    block = nn.Sequential(experts := Limited(most))
    inputs = torch.randn(600, 16), torch.randint(2, (600, 2)), torch.rand(600, 2)
    expected = experts(*inputs)
    apply_policy([block], TILED)
    torch.testing.assert_close(experts(*inputs), expected)
    assert (tiled_in([block]) == {"0"}) == is_tiled


def test_in_16_bits_it_is_as_close_to_fp64_as_plain_pytorch():
    def error(model):
        actual = step(model, (1, 300))[1]
        return sum(
            (actual[name] - each).square().sum() for name, each in expected.items() if "experts" in name
        )

    plain, _ = family("mixtral", num_hidden_layers=1, num_experts_per_tok=4, experts_implementation="eager")
    expected = step(copy.deepcopy(plain.bfloat16()).double(), (1, 300))[1]
    assert error(tiled_copy(plain)[0]) <= 1.5 * error(plain)


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_text"])
def test_under_autocast(kind):
    plain, _ = family(kind, **{"num_experts_per_tok": 8} if kind == "gpt_oss" else {})
    model, blocks = tiled_copy(plain)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(step(model), step(plain), 0.1)
    assert tiled_in(blocks) >= TILED_MODULES[kind]


@pytest.mark.any_device
@pytest.mark.parametrize("padding", ["right", "left", "of one's own"])
def test_eager_attention_with_any_mask(padding):
    """The labels include the padding, so even its outputs have to be plain ones."""
    plain, _ = family("gemma2")
    mask = (torch.arange(150, device=HERE) < torch.tensor([[150], [40]], device=HERE)).long()
    mask = {"right": mask, "left": mask.flip(1)}.get(padding, torch.randn(2, 4, 150, 150, device=HERE))
    assert_same(step(tiled_copy(plain)[0], attention_mask=mask), step(plain, attention_mask=mask))


def test_whoever_wants_the_weights_of_attention_gets_them():
    plain, _ = family("gemma2")
    model, blocks = tiled_copy(plain)
    ids, seen = ids_of((1, 150)), []
    expected = plain(ids, output_attentions=True).attentions
    torch.testing.assert_close(model(ids, output_attentions=True).attentions, expected)
    with blocks[0].self_attn.register_forward_hook(lambda *call: seen.append(call[2][1])):
        model(ids)
    torch.testing.assert_close(seen[0], expected[0])


def test_attention_with_dropout_stays_whole():
    model, blocks = tiled_copy(family("gemma2", attention_dropout=0.1)[0])
    step(model)
    assert findings_in(blocks[0])["self_attn"] == "draws random numbers"


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v3", "qwen3_moe", "qwen3_5_text", "granitemoehybrid"])
@pytest.mark.repeat(when=lambda kind: kind != "gpt_oss")
def test_ten_times_the_length_takes_at_most_eleven_times_the_memory(kind):
    model, _ = tiled_copy(family(kind, vocab_size=CLASSES, max_position_embeddings=4096)[0])

    def peak(length):
        model.zero_grad()
        return measure_peak(lambda: model.model(ids_of((1, length))).last_hidden_state.sum().backward())

    peak(256)
    assert peak(2560) <= 11 * peak(256)


def test_copied_pickled_and_removed():
    plain, _ = family("gpt_oss")
    model, blocks = tiled_copy(plain)
    expected = step(plain)
    for replica in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(step(replica), expected)
        assert tiled_in(replica.model.layers) >= TILED_MODULES["gpt_oss"]
    remove_policy(blocks)
    assert [type(each) for each in model.modules()] == [type(each) for each in plain.modules()]
    torch.testing.assert_close(step(model), expected, rtol=0, atol=0)


@pytest.mark.any_device
@pytest.mark.parametrize(("kind", "share"), [("qwen3_moe", 0.35), ("gpt_oss", 0.2), ("qwen3_5_text", 0.5)])
@pytest.mark.repeat(when=lambda kind, share: kind != "qwen3_moe")
def test_a_limit_takes_them_by_itself_from_the_first_step(kind, share):
    def run(model):
        model.zero_grad()
        model(ids_of((1, 1024)), logits_to_keep=1).logits.sum().backward()

    peer, _ = family(kind)
    model = copy.deepcopy(peer)
    peer.gradient_checkpointing_enable()
    room = int(share * measure_peak(lambda: run(peer), HERE))
    limit_memory(model, budget=other_tensors() + room)
    assert max(measure_peak(lambda: run(model), HERE) for _ in range(3)) <= room
    assert all(row.tiled for row in memory_report(model).rows)
    assert_same(
        *((torch.ones(()), {n: p.grad for n, p in each.named_parameters()}) for each in (model, peer))
    )


def test_a_mask_may_be_filled_anew_before_backward():
    def gradients(model):
        mask = torch.arange(150) >= torch.tensor([[0], [90]])
        loss = model(ids := ids_of((2, 150)), attention_mask=mask, labels=ids).loss
        mask.fill_(True)
        return torch.autograd.grad(loss, list(model.parameters()))

    plain, _ = family("gemma2")
    torch.testing.assert_close(gradients(tiled_copy(plain)[0]), gradients(plain), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoehybrid", "jamba"])
@pytest.mark.repeat(when=lambda kind: kind != "qwen3_5_text")
def test_scans_that_fill_a_cache_and_begin_with_padding(kind):
    plain, _ = family(kind, use_cache=True)
    model, blocks = tiled_copy(plain)
    mask = (torch.arange(150) >= torch.tensor([[90], [0]])).long()
    assert_same(step(model, attention_mask=mask), step(plain, attention_mask=mask))
    assert tiled_in(blocks) >= TILED_MODULES[kind]
    ids = ids_of((2, 150))
    caches = [(each, each(ids[:, :-1]).past_key_values) for each in (model, plain)]
    with torch.no_grad():
        torch.testing.assert_close(
            *(each(ids[:, -1:], past_key_values=cache).logits for each, cache in caches)
        )


def test_adapters_that_come_after_the_policy():
    plain, _ = family("mixtral", num_hidden_layers=1)
    model, blocks = tiled_copy(plain)
    adapted = [(torch.manual_seed(0), with_lora_on_the_experts(each))[1] for each in (model, plain)]
    assert_same(*map(step, adapted))
    assert "mlp.experts" in tiled_in(blocks)


def test_a_model_that_leaves_its_attentions_to_hooks_returns_them():
    model, blocks = gpt2()
    expected = model.eval()(ids_of((1, 150)), output_attentions=True).attentions
    apply_policy(blocks, TILED)
    torch.testing.assert_close(model(ids_of((1, 150)), output_attentions=True).attentions, expected)


def test_a_limit_takes_them_under_a_trainer(tmp_path):
    def train(model):
        quiet = {
            "report_to": [],
            "disable_tqdm": True,
            "use_cpu": True,
            "save_strategy": "no",
            "optim": "sgd",
        }
        args = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=1, max_steps=2, learning_rate=0.1, **quiet
        )
        rows = [dict.fromkeys(("input_ids", "labels"), ids_of((1, 800))[0])]
        transformers.Trainer(model, args, train_dataset=rows).train()

    peer, _ = family("gpt_oss")
    model = copy.deepcopy(peer)
    peer.gradient_checkpointing_enable()
    room = int(0.35 * measure_peak(lambda: train(peer)))
    limit_memory(model, budget=other_tensors() + room)
    assert measure_peak(lambda: train(model)) <= room
    torch.testing.assert_close(model.state_dict(), peer.state_dict())
