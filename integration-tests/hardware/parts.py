"""The parts. Each is some of the project's tests or one of its benchmarks, with a smaller rehearsal."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Part:
    group: str
    name: str
    title: str
    arguments: list[str]  # of pytest in the group "correct", and else of python
    rehearsal: list[str]  # more arguments in a rehearsal, which override the others
    needs: tuple[str, ...] = ()  # modules
    shares_the_gpu: bool = True  # whether several of its tests may run at once

    @property
    def is_tests(self) -> bool:
        return self.group == "correct"


GROUPS = ("correct", "fast", "long")
MODELS = ("transformers",)
ADAPTERS = ("transformers", "peft")
TOGETHER = ["integration-tests/test_together_on_accelerator.py", "--thorough", "-k"]
HEAD_TESTS = ["test_head_on_accelerator.py", "tiles/test_kernels.py"]
HEAD_TESTS += ["loss/test_cross_entropy.py", "loss/test_logprobs.py"]
SAC_TESTS = ["test_sac_on_accelerator.py", "offloading/test_offloader.py", "planning/test_peak_check.py"]
UNPADDING_TESTS = ["tokens/test_attention_in_examples.py", "unpadding/test_unpad_model.py"]
UNPADDING_TESTS += ["unpadding/test_shared_prefixes.py"]
NEEDS_NO_GPU = "not ahead_of_time"

PARTS = [
    Part(
        "correct", "head", "The head's kernels and losses",
        [*(f"packages/head/tests/{file}" for file in HEAD_TESTS), "--thorough", "-k", NEEDS_NO_GPU],
        ["-k", "side_stream or kernels_are_in_use"], (*MODELS, "triton"),
    ),
    Part(
        "correct", "sac", "Policies, plans, offloading and limits",
        [*(f"packages/sac/tests/{file}" for file in SAC_TESTS), "--thorough"],
        ["-k", "dropout_attention"], MODELS,
    ),
    Part(
        "correct", "gemm", "The tuner's kernels",
        ["packages/gemm/tests/candidates/test_gpu_kernels.py", "-k", NEEDS_NO_GPU],
        ["packages/gemm/tests/runtime/test_other_accelerators.py"], ("triton",),
    ),
    Part(
        "correct", "compile", "Compiled models of transformers",
        ["packages/compile/tests/test_transformers.py", "--thorough"], ["-k", "test_lora"], ADAPTERS,
    ),
    Part(
        "correct", "unpad", "Distinct tokens, and torch's variable-length attention",
        [f"packages/compile/tests/{file}" for file in UNPADDING_TESTS],
        ["-k", "this_device or on_a_gpu or collator"], ADAPTERS,
    ),
    *(
        Part(
            "correct", dtype, f"Each package and all together in {dtype}: eager, compiled, CUDA graphs",
            [*TOGETHER, f"half_precision and {dtype}"],
            ["-k", f"{dtype} and head+limit+gemm-eager"], MODELS,
        )
        for dtype in ("bf16", "fp16")
    ),
    Part(
        "correct", "memory", "`limit_memory` under a capped allocator, and the memory of CUDA graphs",
        [*TOGETHER, "not half_precision and not ranks"],
        ["-k", "capped and False"], MODELS,
    ),
    Part(
        "correct", "waits", "No synchronisation in a steady step",
        ["integration-tests/test_host_reads.py", "--thorough"],
        ["-k", "three_lines and False-True"], MODELS, False,
    ),
    Part(
        "correct", "ranks", "Sharding over NCCL, on one rank for each GPU",
        [*TOGETHER, "ranks"], ["-k", "resuming and fsdp2"], MODELS, False,
    ),
    Part(
        "correct", "recipe", "The fine-tuning recipe beside stock",
        ["integration-tests/test_recipe.py", "--thorough", "-k", "follows"],
        ["-k", "lora_with_accumulation"], (*ADAPTERS, "psutil", "matplotlib", "datasets", "tensorboard"),
    ),
    *(
        Part("fast", case, title, ["integration-tests/benchmarks/training.py", case], [], ADAPTERS)
        for case, title in {
            "1b-long": "A 1B Llama trained in full, on long batches",
            "1b-short": "A 1B Llama trained in full, on short batches",
            "8b-long": "An 8B Llama with LoRA, on long batches",
            "8b-short": "An 8B Llama with LoRA, on short batches",
        }.items()
    ),
    Part(
        "fast", "prefixes", "DPO and GRPO on a 1B Llama with LoRA, beside stock TRL",
        ["integration-tests/benchmarks/post_training.py", "--shape=1B", "--answer=256"],
        ["--shape=toy", "--answer=8", "--rounds=1"], (*ADAPTERS, "trl", "datasets"),
    ),
    Part(
        "fast", "losses", "The head at every memory, and beside Liger, Cut Cross-Entropy and TRL",
        ["packages/head/benchmarks/losses.py", "--only", "curve", "peers", "logprobs"],
        ["--size", "64", "16", "1000", "--rounds=2"],
    ),
    Part(
        "fast", "tuner", "The tuner beside TunableOp and max-autotune",
        ["packages/gemm/benchmarks/shapes.py", "--only=shapes", "--details", "--models=Llama 8B",
         "--dtypes=bfloat16", "--minutes=5"],
        ["--models=SmolLM2", "--dtypes=float32", "--tokens=256", "--seconds=0.05", "--minutes=0.03"],
    ),
    Part(
        "fast", "host", "The host's time beside torch's own tools",
        ["integration-tests/benchmarks/host.py"], ["--only=sac", "--seconds=0.1"], MODELS,
    ),
    Part(
        "long", "mixture", "A mixture's step under a limit, beside checkpointing with grouped GEMMs",
        ["integration-tests/benchmarks/long_sequences.py", "--only", "qwen3_moe", "qwen3_moe+lora",
         "--tokens=32768"],
        ["--only", "qwen3_moe", "--tokens=4096", "--rounds=1"], ADAPTERS,
    ),
    Part(
        "long", "longest", "The longest sequence that fits, extrapolated",
        ["integration-tests/benchmarks/longest.py"], [], ADAPTERS,
    ),
]  # fmt: skip
