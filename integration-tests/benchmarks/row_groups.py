"""Large batches under `limit_memory`, beside checkpointing and sentence-transformers' cached loss.

Peaks count what a step holds above weights and gradients. Prints Markdown tables.
"""

import argparse
import copy
import gc
import random
import statistics
import tempfile
import time

import torch
import torch.nn.functional as F
import transformers

from leantrain_head import chunk_head
from leantrain_sac import limit_memory, measure_peak, memory_report, remove_policy

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WIDTH = 1024 if DEVICE.type == "cuda" else 256
SIZES = {"vocab_size": 2048, "hidden_size": WIDTH, "num_hidden_layers": 4, "num_attention_heads": WIDTH // 64}
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = "the a model trains on rows of text in small groups and keeps what it needs for each step"
MIB = 2**20


def bert():
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertModel(
        transformers.BertConfig(intermediate_size=4 * WIDTH, **SIZES, **rates), False
    )


def llama():
    config = transformers.LlamaConfig(intermediate_size=7 * WIDTH // 2, use_cache=False, **SIZES)
    return chunk_head(transformers.LlamaForCausalLM(config))


def tokens(*shape):
    return torch.randint(SIZES["vocab_size"], shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def on_pairs(model, rows):
    first, second = (model(ids).last_hidden_state.mean(1) for ids in tokens(2, rows, 32))
    scores = 20 * F.normalize(first) @ F.normalize(second).T
    F.cross_entropy(scores, torch.arange(rows, device=DEVICE)).backward()


def on_text(model, rows):
    model(ids := tokens(rows, 128), labels=ids).loss.backward()


def bytes_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def existing_bytes(device=DEVICE):
    """Return all tensors of the process, which a budget counts too."""
    gc.collect()
    if device.type != "cpu":
        return torch.accelerator.memory_allocated()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    return sum(storage.nbytes() for storage in {each.untyped_storage() for each in tensors if each.is_cpu})


def peak_of(model, step, rows):
    model.zero_grad()
    return measure_peak(lambda: step(model, rows), DEVICE) - bytes_of(model)


def seconds_of(run):
    start = time.perf_counter()
    run()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def take_gradients(model):
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).cpu().numpy().copy()
    model.zero_grad()
    return gradients


def beside_checkpointing(name, make, step, rows, rounds):
    torch.manual_seed(0)
    ours = make().to(DEVICE).train()
    peer = copy.deepcopy(ours)
    peer.gradient_checkpointing_enable()
    floor = peak_of(peer, step, rows)
    expected = take_gradients(peer)
    limit_memory(ours, budget=existing_bytes() + bytes_of(ours) + floor // 4)
    peaks = [peak_of(ours, step, rows) for _ in range(3)]
    error = torch.as_tensor(take_gradients(ours) - expected).norm() / torch.as_tensor(expected).norm()
    ratios = []
    for index in range(rounds):
        times = {}
        for model in (ours, peer)[:: 1 if index % 2 else -1]:
            times[model] = seconds_of(lambda model=model: step(model, rows))
            model.zero_grad()
        ratios.append(times[ours] / times[peer])
    groups = max(memory_report(ours).rows, key=lambda row: row.passes).groups
    time_ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    figures = f"{floor / MIB:.0f}", f"{max(peaks) / floor:.2f}", groups, time_ratio, f"{error:.0e}"
    print(f"| {name} | {' | '.join(map(str, figures))} |", flush=True)


def with_ten_times_the_rows(name, make, step, rows, length):
    """The budget is five hidden states of the batch. Its outputs and their gradients take most of that."""
    peaks = []
    for count in (rows, 10 * rows):
        model = make().to(DEVICE).train()
        budget = existing_bytes() + 2 * bytes_of(model) + 5 * count * length * WIDTH * 4
        peaks.append(peak_of(limit_memory(model, budget=budget), step, count))
        remove_policy(model)
    print(
        f"{name}: {rows} rows take {peaks[0] / MIB:.0f} MiB, and {10 * rows} take {peaks[1] / MIB:.0f} MiB."
    )


def under_sentence_transformers(pairs, mini_batch, steps):
    import datasets
    import sentence_transformers as st

    try:
        from sentence_transformers.sentence_transformer import losses
    except ImportError:
        from sentence_transformers import losses

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            times.append(time.perf_counter() - self.start)

    def train(budget, count, measures):
        model = st.SentenceTransformer(EMBEDDER, device=str(DEVICE))
        if budget is None:
            loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=mini_batch)
        else:
            loss = losses.MultipleNegativesRankingLoss(limit_memory(model, budget=existing_bytes() + budget))
        with tempfile.TemporaryDirectory() as folder:
            arguments = st.SentenceTransformerTrainingArguments(
                folder, per_device_train_batch_size=pairs, max_steps=count, report_to="none",
                save_strategy="no", disable_tqdm=True, dataloader_pin_memory=False,
            )  # fmt: skip
            trainer = st.SentenceTransformerTrainer(model, arguments, data, loss=loss, callbacks=[Clock()])
            trainer.remove_callback(transformers.PrinterCallback)
            times.clear()
            return measure_peak(trainer.train, DEVICE) if measures else trainer.train()

    draw = random.Random(0)
    words = TEXT.split()
    columns = {
        name: [" ".join(draw.choices(words, k=draw.randint(*lengths))) for _ in range(pairs * steps)]
        for name, lengths in (("anchor", (4, 10)), ("positive", (8, 20)))
    }
    data = datasets.Dataset.from_dict(columns)
    times = []
    print("\n| | MiB above the weights | first step, s | later steps, s |\n| --- | --- | --- | --- |")
    budget = None
    for title in (f"cached loss, mini-batches of {mini_batch}", "plain loss with `limit_memory`"):
        peak = train(budget, 2, True)  # The optimizer has its state from the second step.
        train(budget, steps, False)
        first, *later = times
        spread = f"{statistics.median(later):.1f} ({min(later):.1f} to {max(later):.1f})"
        print(f"| {title} | {peak / MIB:.0f} | {first:.1f} | {spread} |", flush=True)
        budget = peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ("checkpointing", "rows", "cached")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mini-batch", type=int, default=32, help="of the cached loss")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if "checkpointing" in options.only:
        print(
            "| | checkpointing, MiB | peak / that | groups | time / checkpointing | error of the gradients |"
        )
        print("| --- | --- | --- | --- | --- | --- |")
        beside_checkpointing("BERT, 256 pairs of 32 tokens", bert, on_pairs, 256, options.rounds)
        beside_checkpointing("Llama, 128 rows of 128 tokens", llama, on_text, 128, options.rounds)
    if "rows" in options.only:
        with_ten_times_the_rows("BERT", bert, on_pairs, 64, 32)
    if "cached" in options.only:
        under_sentence_transformers(256, options.mini_batch, 5)


if __name__ == "__main__":
    main()
