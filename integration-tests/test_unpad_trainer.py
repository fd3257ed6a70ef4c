"""Under TRL's trainers each distinct token is computed once, and the weights are stock's."""

import copy
import tempfile

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from leantrain_compile import padding_report, repad_trainer, unpad_trainer
from leantrain_head import chunk_trainer
from leantrain_sac import limit_memory
from tiny_models import CLASSES, tiny
from trl_runs import QUIET, SHORT, lengths_and_parity, tokenizer

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("error::leantrain_sac.PolicyWarning", "error:unpad_")
INNER = 56  # Only an MLP has this width.
GRPO = {"num_generations": 4, "max_completion_length": 6, "gradient_accumulation_steps": 3}


def build(kind, *, lora=False, arguments=None, **options):
    def words(count):
        return "".join(f" {word}" for word in torch.randint(3, CLASSES, (count,)).tolist())

    torch.manual_seed(0)
    model, arguments = tiny(num_hidden_layers=2, intermediate_size=INNER), dict(arguments or {})
    system = words(20)
    columns = {"SFT": ["completion"], "DPO": ["chosen", "rejected"]}.get(kind, [])
    rows = [{"prompt": system + words(20 + i), **{name: words(9 - i) for name in columns}} for i in range(8)]
    if lora:
        arguments["peft_config"] = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM")
    elif kind == "DPO":
        arguments["ref_model"] = copy.deepcopy(model)
        arguments["ref_model"].get_input_embeddings().weight.data.add_(0.1)
    if kind in ("GRPO", "RLOO"):
        arguments = {"reward_funcs": lengths_and_parity, **arguments}
        options = GRPO | {"beta": 0.1 * lora} | options
    args = getattr(trl, f"{kind}Config")(tempfile.mkdtemp(), **QUIET | SHORT | options)
    data = datasets.Dataset.from_list(rows)
    return getattr(trl, f"{kind}Trainer")(
        model, args=args, train_dataset=data, processing_class=tokenizer(), **arguments
    )


class TokensInTheMlp(TorchDispatchMode):
    """Counts the tokens of each call of an activation, for each batch that a model gets with labels."""

    def __init__(self, *models):
        super().__init__()
        self.batches, self.seen = [], []
        for model in models:
            model.register_forward_pre_hook(self.begin, with_kwargs=True)
            model.register_forward_hook(self.end)

    def begin(self, model, args, kwargs):
        self.seen = []
        if "labels" in kwargs:
            self.batches.append((kwargs["input_ids"], kwargs["attention_mask"], self.seen))

    def end(self, *_):
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.silu.default:
            self.seen.append(args[0].numel() // INNER)
        return op(*args, **(kwargs or {}))

    def totals(self):
        """Return the tokens that were computed, the distinct ones, and the real ones."""
        computed = distinct = real = 0
        for ids, mask, seen in self.batches:
            rows = zip(ids.tolist(), mask.tolist(), strict=True)
            distinct += len(
                {tuple(row[: end + 1]) for row, marks in rows for end in range(len(row)) if marks[end]}
            )
            computed += max(seen)
            real += int(mask.sum())
        return computed, distinct, real


def run(trainer):
    before = copy.deepcopy(trainer.model.state_dict())
    with TokensInTheMlp(*filter(None, (trainer.model, getattr(trainer, "ref_model", None)))) as tokens:
        trainer.train()
    updates = {name: weight - before[name] for name, weight in trainer.model.state_dict().items()}
    assert any(update.any() for update in updates.values())
    return updates, tokens.totals()


def assert_same_updates(make, change=unpad_trainer):
    expected, _ = run(make())
    actual, totals = run(trainer := change(make()))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)
    return trainer, totals


def with_all_three(trainer):
    limit_memory(trainer.model, budget="1GiB")
    return chunk_trainer(unpad_trainer(trainer))


@pytest.mark.parametrize(("kind", "gain"), [("SFT", 1.3), ("DPO", 2), ("GRPO", 2.8), ("RLOO", 2.8)])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.repeat(
    when=lambda kind, gain, lora: (kind, lora) not in (("SFT", False), ("DPO", False), ("GRPO", True))
)
def test_an_mlp_sees_each_distinct_token_once(kind, gain, lora):
    change = with_all_three if lora else unpad_trainer
    _, (computed, distinct, real) = assert_same_updates(lambda: build(kind, lora=lora), change)
    assert computed <= 1.05 * distinct
    assert gain * computed <= real


@pytest.mark.parametrize(
    ("options", "is_regrouped"),
    [
        ({"loss_type": "bnpo"}, False),
        ({"top_entropy_quantile": 0.5}, False),
        (
            {
                "loss_type": "grpo",
                "steps_per_generation": 4,
                "gradient_accumulation_steps": 2,
                "num_iterations": 2,
                "max_steps": 5,
            },
            True,
        ),
        ({"loss_type": "dr_grpo", "steps_per_generation": 2, "gradient_accumulation_steps": 6}, True),
        ({"steps_per_generation": 6, "gradient_accumulation_steps": 4, "max_steps": 4}, True),
    ],
)
@pytest.mark.repeat(when=lambda options, is_regrouped: options.get("loss_type") not in ("bnpo", "grpo"))
def test_answers_move_only_where_no_step_changes(options, is_regrouped):
    def make():
        # A third of the tokens end an answer, so that micro-batches are cut to different lengths.
        ends = {"eos_token_id": list(range(2, CLASSES // 3))}
        trainer = build("GRPO", generation_kwargs=ends, **options)
        trainer.eos_token_ids = ends["eos_token_id"]
        return trainer

    def prompts_of(trainer):
        return [batch["prompt_ids"].tolist() for batch in trainer._buffered_inputs]

    stock = make()
    expected, _ = run(stock)
    actual, _ = run(ours := unpad_trainer(make()))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)
    assert (prompts_of(ours) != prompts_of(stock)) == is_regrouped


def test_a_reward_model_is_covered_and_all_is_undone():
    def make():
        torch.manual_seed(1)
        config = tiny(num_hidden_layers=2, num_labels=1).config
        scorer = transformers.AutoModelForSequenceClassification.from_config(config).eval()
        return build(
            "GRPO",
            max_steps=1,
            arguments={
                "reward_funcs": [scorer, lengths_and_parity],
                "reward_processing_classes": [tokenizer(), None],
            },
        )

    trainer, _ = assert_same_updates(make)
    report = padding_report(trainer.reward_funcs[0])
    assert 3 * report.computed < report.real
    assert "_prepare_inputs" not in vars(repad_trainer(trainer))
    for model in (trainer.model, trainer.reward_funcs[0]):
        with pytest.raises(ValueError, match="Call unpad_model"):
            padding_report(model)


def test_what_is_refused():
    trainer = build("DPO")
    with pytest.raises(TypeError, match="call unpad_model"):
        unpad_trainer(trainer.model)
    trainer.ref_model = torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match=r"left trainer\.ref_model as it was"):
        unpad_trainer(trainer)
    trainer.model_init = tiny
    with pytest.raises(ValueError, match="model_init"):
        unpad_trainer(trainer)
