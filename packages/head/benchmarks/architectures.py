"""Run `verify_head` on every causal LM architecture of the installed transformers."""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from leantrain_head import chunk_head, verify_head
from tiny_configs import CLASSES, EXTRA_INPUTS, tiny_config

MOST_PARAMETERS = 60_000_000
OUTCOMES = ("wrong", "fell back", "chunked", "could not be built")
PAGE = """# Architectures

`nox -s architectures` writes this page. It builds each causal language model of transformers {transformers}
with small random weights, and compares the loss and all gradients with and without `chunk_head` (fp32, CPU,
torch {torch}). "Could not be built" means that the plain model failed at that size. For a model of your
own, use [`verify_head`](troubleshooting.md#see-what-is-active).

{totals}

{rows}
"""


def build(model_type: str) -> tuple[torch.nn.Module, dict]:
    """A model and a batch on which the stock code completes a step."""
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    errors = []
    for depth in (2, None):
        try:
            config = tiny_config(model_type, depth)
            if not isinstance(config, model_class.config_class):
                config = config.get_text_config()
            with torch.device("meta"):
                size = sum(parameter.numel() for parameter in model_class(config).parameters())
            if size > MOST_PARAMETERS:
                raise ValueError(f"still {size / 1e6:.0f}M parameters after shrinking")
            torch.manual_seed(0)
            model, ids = model_class(config).float().train(), torch.randint(3, 250, (2, 48))
            batch = {"input_ids": ids, "labels": ids.masked_fill(ids < 30, -100), "use_cache": False}
            batch |= EXTRA_INPUTS.get(model_type, {})
            loss = model(**{**batch, "labels": batch["labels"].clone()}).loss
            loss.backward()
            if not loss.isfinite():
                raise ValueError("the stock loss is not finite")
            return model, batch
        except Exception as error:
            errors.append(error)
    raise errors[0]


def examine(model_type: str) -> tuple[str, str]:
    try:
        model, batch = build(model_type)
    except Exception as error:
        return "could not be built", describe(error)
    try:
        chunk_head(model, chunk_bytes=32 * CLASSES * 4)
    except ValueError as error:
        return "fell back", f"refused: {error}"
    try:
        verdict = verify_head(model, batch)
    except Exception as error:
        return "wrong", describe(error)
    if not verdict.exact:
        return "wrong", " ".join(str(verdict).split())
    return ("chunked", "") if verdict.chunked else ("fell back", verdict.fallback)


def describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".replace("|", "/").split())[:130]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--output", type=Path, help="the Markdown page to write")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)

    results = {}
    for model_type in arguments.model_types:
        results[model_type] = examine(model_type)
        print(model_type, *results[model_type], sep="\t", flush=True)
    counts = Counter(outcome for outcome, _ in results.values())
    totals = f"Of {len(results)} architectures: " + ", ".join(f"{counts[o]} {o}" for o in OUTCOMES) + "."
    print(totals)
    if arguments.output:
        names = {each: [name for name in results if results[name][0] == each] for each in OUTCOMES}
        rows = "\n\n".join(f"**{each.capitalize()}:** {', '.join(names[each])}." for each in counts)
        versions = {"transformers": transformers.__version__, "torch": torch.__version__}
        arguments.output.write_text(PAGE.format(totals=totals, rows=rows, **versions))
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
