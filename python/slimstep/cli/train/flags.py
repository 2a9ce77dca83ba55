"""The flags of `slimstep train`."""

import argparse
from typing import Any

from slimstep.cli.common import machine, plot
from slimstep.cli.common.command import (
    COUNT,
    DENSITY,
    FILE,
    FOLDER,
    non_negative_number,
    path,
    positive_number,
    whole_number,
)
from slimstep.cli.common.models import MODELS
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.common.settings import SWITCHES, Settings
from slimstep.cli.train.checkpoint import CHECKPOINT_SECONDS, FILE_NAME
from slimstep.cli.train.reading import DEFAULT_FIELD

_THETA = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Settings get no argparse default: --resume must know which ones were really given.
    def setting(flag: str, meaning: str, **details: Any) -> None:
        default = getattr(Settings, flag[2:].replace("-", "_"))
        suffix = "" if default is None or default is False else f" (default: {default})"
        parser.add_argument(flag, help=meaning + suffix, **details)

    setting("--text", "text or JSON Lines to learn (default: Python's own documentation)", **FILE)
    setting("--valid-text", "the text to validate on (default: the last tenth of --text)", **FILE)
    setting(
        "--field",
        f"read the texts as JSON Lines, and learn this key (default: {DEFAULT_FIELD}, "
        "for a name that ends in .jsonl, .ndjson or .json)",
        metavar="KEY",
    )
    setting("--optimizer", ", ".join(OPTIMIZERS), choices=OPTIMIZERS, metavar="NAME")
    setting(
        "--model",
        f"{', '.join(MODELS)}; or, to fine-tune it, a transformers model's folder or its name on "
        "the Hugging Face Hub",
        type=path,
        metavar="NAME",
    )
    setting("--rank", "the projection's rank (default: by optimizer and model)", **COUNT)
    setting(
        "--lr",
        "the peak learning rate (default: by optimizer, and lower to fine-tune)",
        type=non_negative_number,
    )
    setting(
        "--embedding-lr",
        "the peak rate of embeddings, the output head and vectors (default: --lr, but ten "
        "times that when slim pre-trains)",
        type=non_negative_number,
        metavar="LR",
    )
    setting(
        "--max-grad-norm",
        "clip the gradients to this global norm (default: none, but 1 with --radius)",
        type=positive_number,
        metavar="NORM",
    )
    setting("--steps", "steps in all: a tenth warm up, then the rate falls by a cosine", **COUNT)
    setting("--batch", "sequences in a micro-batch", **COUNT)
    setting("--accumulate", "micro-batches in a step", **COUNT)
    setting(
        "--adaptive-batch",
        "take 2 to 64 micro-batches a step: enough that the gradient's noise is at most THETA "
        f"times its signal ({_THETA:g} if no number is given)",
        type=positive_number,
        nargs="?",
        const=_THETA,
        metavar="THETA",
    )
    setting("--seq-len", "tokens in a sequence", **COUNT)
    setting("--dtype", "the weights' type; fp16 gets no loss scaling", choices=machine.DTYPES)
    setting(
        "--seed",
        "fixes the first weights, dropout and the order of the data",
        type=whole_number(0, 2**32 - 1),
        metavar="N",
    )
    for flag, meaning in SWITCHES.items():
        setting(flag, meaning, action="store_const", const=True)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    parser.add_argument(
        "--no-memory-check",
        action="store_true",
        help="start even if the run is predicted not to fit in the device's free memory",
    )
    parser.add_argument(
        "--out",
        **FOLDER,
        help=f"write {FILE_NAME} here every {CHECKPOINT_SECONDS / 60:g} minutes and at the end, "
        "and then a fine-tuned model; without it, a fine-tuning run and a run that is stopped are "
        "saved in a new folder",
    )
    parser.add_argument("--plot", **FILE, help=f"draw the loss here ({', '.join(plot.SUFFIXES)})")
    parser.add_argument(
        "--resume",
        **FOLDER,
        nargs="?",
        const=True,
        help="go on from this folder or checkpoint (default: --out) with its saved settings, "
        "and keep saving there unless --out is given",
    )
    _add_parallel_arguments(parser)


def _add_parallel_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "several processes",
        "Start these as `torchrun --nproc-per-node N -m slimstep train ...`. The sizes multiply to "
        "the number of ranks, and --batch is split over those of --dp and --fsdp.",
    )
    for flag, meaning in (
        ("--dp", "copies of the model (default: the ranks that the other sizes leave)"),
        ("--fsdp", "ranks that shard each copy's weights, gradients and optimizer state"),
        ("--tp", "ranks that split each layer's heads and feed-forward units"),
        ("--pp", "pipeline stages, which split the layers"),
    ):
        group.add_argument(flag, **COUNT, help=meaning)
    group.add_argument(
        "--radius",
        **DENSITY,
        help=f"with --dp and AdamW, send only this share of most gradients ({DENSITY['const']} if "
        "no number is given)",
    )
    group.add_argument(
        "--radius-start",
        type=whole_number(0),
        metavar="N",
        help="steps before Radius starts (default: a fifth of --steps)",
    )
    group.add_argument(
        "--radius-interval",
        **COUNT,
        help="steps from one dense step to the next (default: a twelfth of --steps, from 2 to 200)",
    )
