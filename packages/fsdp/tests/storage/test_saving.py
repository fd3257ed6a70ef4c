"""Checkpoints, exports, and weights for a model that was built on the meta device."""

import json
import os
import pickle
import signal

import pytest
import torch
import torch.distributed as dist
import transformers

from fsdp_models import (
    FSDP1,
    FSDP2,
    TRACED,
    Model,
    assert_same_weights,
    assert_trains_alike,
    backward_in_one_process,
    batch,
    each_mode,
    local_loss,
    pair,
    wrappers,
)
from leantrain_fsdp import full_state_dict, load_checkpoint, save_checkpoint, shard
from processes import Pool, on_ranks


def train(model, optimizer, step, in_one_process=False):
    if in_one_process:
        backward_in_one_process(model, step=step)
    else:
        local_loss(model, batch(step=step)).backward()
    optimizer.step()
    optimizer.zero_grad()


def adam(model, rate=1e-2):
    return torch.optim.AdamW(model.parameters(), rate, eps=1e-3)


def wrapped_and_compiled(model):
    wrappers(model)
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend="eager")


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        pytest.param(*first.values, *second.values, marks=[*first.marks, *second.marks, *marks])
        for first, second, marks in (
            (FSDP2, TRACED, [pytest.mark.version_sensitive]),
            (TRACED, FSDP1, []),
            (FSDP1, FSDP2, []),
            (FSDP1, FSDP1, [pytest.mark.version_sensitive]),
        )
    ],
)
@on_ranks()
def test_a_run_resumes_in_another_mode_and_takes_the_same_step(saver, loader, tmp_path):
    model, reference = pair(saver, prepare=wrapped_and_compiled)
    optimizer, plain_optimizer = adam(model), adam(reference)
    for step in range(2):
        train(model, optimizer, step)
        train(reference, plain_optimizer, step, in_one_process=True)
        save_checkpoint(tmp_path, model, optimizer, {"step": step})
    assert len(list(tmp_path.iterdir())) == 2

    resumed, _ = pair(loader)
    optimizer = adam(resumed, rate=1.0)
    local_loss(resumed, batch()).backward()  # a warm-up, whose gradients must not hide the state
    assert load_checkpoint(tmp_path, resumed, optimizer) == {"step": 1}
    optimizer.zero_grad()
    train(resumed, optimizer, 2)
    train(reference, plain_optimizer, 2, in_one_process=True)
    assert_same_weights(resumed, reference)
    assert resumed.head.weight is resumed.embed.weight


@on_ranks(2)
def save_on_two(folder):
    model, _ = pair("traced")
    train(model, optimizer := adam(model), 0)
    save_checkpoint(folder, model, optimizer)
    if state := full_state_dict(model):
        torch.save(state, folder / "plain.pt")


@on_ranks(4)
def load_on_four(folder):
    model, reference = pair("fsdp2")
    load_checkpoint(folder, model, optimizer := adam(model))
    reference.load_state_dict(torch.load(folder / "plain.pt"))
    load_checkpoint(folder, reference, plain_optimizer := adam(reference))
    train(model, optimizer, 1)
    train(reference, plain_optimizer, 1, in_one_process=True)
    assert_same_weights(model, reference)


def test_another_world_size_and_a_plain_model_without_a_group(tmp_path):
    save_on_two(folder=tmp_path)
    load_on_four(folder=tmp_path)
    load_checkpoint(tmp_path, model := Model())
    torch.testing.assert_close(dict(model.state_dict()), torch.load(tmp_path / "plain.pt"), rtol=0, atol=0)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_parameters_without_optimizer_state_resume_without_it(steps, tmp_path):
    models = [Model(), Model()]
    for model in models:
        model.unused = torch.nn.Linear(2, 2)
    optimizers = [adam(model) for model in models]
    for step in range(steps):
        local_loss(models[0], batch(0, step)).backward()
        optimizers[0].step()
    save_checkpoint(tmp_path, models[0], optimizers[0])
    load_checkpoint(tmp_path, models[1], optimizers[1])
    states = [
        {key: state for key, state in each.state_dict()["state"].items() if state} for each in optimizers
    ]
    torch.testing.assert_close(*states)
    assert {int(state["step"]) for state in states[1].values()} == {steps} - {0}


def be_killed_while_saving(folder):
    model, _ = pair("traced")
    save_checkpoint(folder, model, extra="first")
    train(model, adam(model), 0)
    if dist.get_rank() == 1:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(BaseException, match=r"peer|pipe"):
        save_checkpoint(folder, model, extra="second")


def test_a_save_that_is_killed_leaves_the_last_one_whole(tmp_path):
    pool = Pool(2)
    assert pool.run(__name__, "be_killed_while_saving", {"folder": tmp_path}) == [
        ("passed", ""),
        ("failed", "died"),
    ]
    pool.close()
    assert len(list(tmp_path.glob("shards-*"))) == 1
    original, model = Model(), Model()
    assert load_checkpoint(tmp_path, model) == "first"
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def set_a_trap(folder):
    """In a checkpoint without checksums, as the first release wrote them."""
    manifest = json.loads((path := folder / "checkpoint.json").read_text())
    path.write_text(json.dumps({key: manifest[key] for key in manifest.keys() - {"files", "checksum"}}))
    next(folder.glob("*/.metadata")).write_bytes(pickle.dumps(Trap(folder / "ran")))


def edit_manifest(**changes):
    def edit(folder):
        path = folder / "checkpoint.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "checkpoint.json").unlink(), "no finished checkpoint"),
        (lambda folder: (folder / "checkpoint.json").write_text("{"), "not JSON"),
        (edit_manifest(version=2), "has version 2"),
        (edit_manifest(shards=".."), "which are missing"),
        (lambda folder: next(folder.glob("*/*.distcp")).write_bytes(b"short"), "cut short"),
        (set_a_trap, "mkdir"),
        (edit_manifest(extra=3), "was edited"),
        (lambda folder: save_checkpoint(folder, Model(width=16)), "has no embed.weight of shape"),
        (lambda folder: save_checkpoint(folder, Model(depth=5)), "The model has no blocks.4"),
    ],
)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_bad_checkpoint_changes_nothing_and_runs_no_code(damage, message, tmp_path):
    save_checkpoint(tmp_path, Model())
    damage(tmp_path)
    before = (model := Model()).embed.weight.clone()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_checkpoint(tmp_path, model)
    assert model.embed.weight.equal(before)
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def pretrained(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=37, hidden_size=16, intermediate_size=25, num_hidden_layers=3, num_attention_heads=4,
        tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path, max_shard_size="8KB")
    return tmp_path


def on_meta(folder):
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder))


@each_mode
@on_ranks()
def test_built_on_meta_with_fresh_storage_full_of_nan(mode, pretrained):
    model, reference = on_meta(pretrained), transformers.LlamaForCausalLM.from_pretrained(pretrained)
    torch.use_deterministic_algorithms(True)  # torch.empty fills with NaN
    try:
        model = shard(model, model.model.layers, mode=mode, weights=pretrained)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(list(model.buffers()), list(reference.buffers()), rtol=0, atol=0)
    assert_trains_alike(model, reference, loss=lambda model, ids: model(ids[None], labels=ids[None]).loss)


@pytest.mark.parametrize("mode", [FSDP2])
@on_ranks()
def test_adapters_on_meta_start_as_peft_starts_them(mode, pretrained):
    peft = pytest.importorskip("peft")
    layers, ids = (model := on_meta(pretrained)).model.layers, batch()[None]
    model = shard(peft.get_peft_model(model, peft.LoraConfig(r=2)), layers, mode=mode, weights=pretrained)
    loss = model(ids, labels=ids).loss
    torch.testing.assert_close(
        loss, transformers.LlamaForCausalLM.from_pretrained(pretrained)(ids, labels=ids).loss
    )
    loss.backward()
    assert layers[0].self_attn.q_proj.lora_B.default.weight.grad.full_tensor().abs().min() > 0


@each_mode
@on_ranks()
def test_no_rank_holds_the_whole_model_while_loading(mode):
    reference = Model(64, depth=16)
    with torch.device("meta"):
        model = Model(64, depth=16)
    with torch.profiler.profile(profile_memory=True) as profile:
        model = shard(model, model.blocks, mode=mode, weights=reference.state_dict())
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = (
        torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()
    )
    assert peak < 0.7 * sum(parameter.nbytes for parameter in reference.parameters())
    assert_trains_alike(model, reference)


@pytest.mark.parametrize("mode", [TRACED])
@on_ranks()
def test_weights_that_do_not_fit_change_nothing(mode, tmp_path):
    with torch.device("meta"):
        model = Model()
        model.blocks[0].register_buffer("mask", torch.ones(3), persistent=False)
    for weights, message in (
        (None, "Pass weights="),
        (Model(16).state_dict(), "has the shape"),
        (Model(depth=3).state_dict(), "lacks 8 parameters, such as blocks.3"),
        (Model().state_dict(), "blocks.0.mask is on the meta device"),
        (tmp_path, "neither a safetensors file"),
        (__file__, "not a readable safetensors file"),
    ):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            shard(model, model.blocks, mode=mode, weights=weights)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
