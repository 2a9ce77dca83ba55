"""The command `slimstep bench`."""

import argparse
import gc
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from slimstep.cli.bench import chart, timing
from slimstep.cli.bench.peers import FUSED_ADAMW, FUSED_SGD, PEERS
from slimstep.cli.bench.timing import Contender
from slimstep.cli.common import machine, plot
from slimstep.cli.common.command import COUNT, FILE, Outcome, whole_number
from slimstep.cli.common.errors import CommandError, is_installed
from slimstep.cli.common.formatting import format_bytes, format_table, note
from slimstep.cli.common.models import MODELS
from slimstep.cli.common.optimizers import OPTIMIZERS, Recipe, ours


@dataclass(frozen=True)
class Shapes:
    matrices: list[tuple[int, int]]
    hidden: int  # The ranks follow from it.


def _llama(name: str, layers: int) -> Shapes:
    return Shapes(MODELS[name].layer_matrices() * layers, MODELS[name].hidden)


SHAPES = {
    "tiny": _llama("small", layers=1),
    "60m": _llama("llama-60m", layers=8),
    "1b-layer": _llama("llama-1b", layers=1),
    "7b-layer": _llama("llama-7b", layers=1),
    "many-small": Shapes([(64, 64)] * 1000, hidden=64),
}


def _recipes() -> dict[str, Recipe]:
    def on_int8_weights(name: str, **changes: Any) -> Recipe:
        return replace(OPTIMIZERS[name], int8_weights=True, peer=name, **changes)

    int8 = {
        "slim-int8": on_int8_weights("slim"),
        "apollo-mini-int8": on_int8_weights("apollo-mini"),
        "q-apollo": on_int8_weights("apollo", build=ours("QAPOLLOAdamW")),
        "q-galore-8bit": on_int8_weights("galore-8bit", build=ours("QGaLoreAdamW8bit")),
    }
    return OPTIMIZERS | int8 | PEERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, names = parser.add_argument, list(_recipes())
    add(
        "--shapes",
        nargs="+",
        choices=SHAPES,
        default=["60m"],
        metavar="NAME",
        help=f"the weights, any of: {', '.join(SHAPES)} (default: 60m)",
    )
    add(
        "--optimizers",
        nargs="+",
        choices=names,
        metavar="NAME",
        help=f"any of: {', '.join(names)}; {FUSED_ADAMW} always runs (default: all installed)",
    )
    add(
        "--dtype",
        nargs="+",
        choices=machine.DTYPES,
        default=["fp32"],
        metavar="TYPE",
        help=f"the weights' type, any of: {', '.join(machine.DTYPES)} (default: fp32)",
    )
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add("--threads", type=whole_number(1, 1024), metavar="N", help="CPU threads (default: torch's)")
    add("--renewing", action="store_true", help="time steps that also renew the projection")
    add("--repeats", **COUNT, default=9, help="timed steps to take the median of (default: 9)")
    add("--plot", **FILE, help=f"draw times and memory here ({', '.join(plot.SUFFIXES)})")


def run(args: argparse.Namespace) -> Outcome:
    device = machine.available_device(args.device)
    dtypes = list(dict.fromkeys(args.dtype))
    races = [(shapes, dtype) for shapes in dict.fromkeys(args.shapes) for dtype in dtypes]
    if args.plot:
        plot.require_drawable(Path(args.plot))
    for shapes, dtype in races:
        matrices = SHAPES[shapes].matrices
        timing.require_room_for_weights(shapes, matrices, machine.DTYPES[dtype], device)
    names = _chosen_names(args.optimizers, device)
    if args.threads:
        torch.set_num_threads(args.threads)
    steps = "renewing steps" if args.renewing else "steps"
    heading = f"{machine.describe(device)}, median of {args.repeats} {steps}"
    measured: list[list[dict[str, Any]]] = []
    for shapes, dtype in races:
        if measured:
            gc.collect()  # The last race's optimizers may be in cycles, and still hold their state.
        measured.append(_measure(shapes, dtype, names, device, args))
    rows = [row for race in measured for row in race]
    result = {
        "device": str(device),
        "kernels": machine.kernels_name(device),
        "threads": torch.get_num_threads(),
        "dtype": dtypes[0] if len(dtypes) == 1 else None,
        "repeats": args.repeats,
        "renewing": args.renewing,
        "torch": str(torch.__version__),
        "plot": args.plot and plot.save_or_warn(args.plot, lambda: chart.figure(heading, rows)),
        "results": rows,
    }
    ours_failed = any(row["error"] and row["optimizer"] not in PEERS for row in rows)
    return Outcome(result, "\n\n".join([heading, *map(_table, measured)]), status=int(ours_failed))


def _chosen_names(wanted: list[str] | None, device: torch.device) -> list[str]:
    recipes, names = _recipes(), []
    for name in wanted or recipes:
        recipe = recipes[name]
        if not is_installed(recipe.needs):
            if wanted:
                raise CommandError(f"{name} needs {recipe.needs}, which is not installed")
        elif device.type not in recipe.devices:
            limit = f"{name} runs only with --device {' or '.join(recipe.devices)}"
            if wanted:
                raise CommandError(limit)
            note(f"{limit}, so it is left out")
        else:
            names.append(name)
    return list(dict.fromkeys([*names, FUSED_ADAMW]))


def _measure(
    shapes: str, dtype: str, names: list[str], device: torch.device, args: argparse.Namespace
) -> list[dict[str, Any]]:
    recipes, hidden = _recipes(), SHAPES[shapes].hidden
    weights = timing.random_weights(SHAPES[shapes].matrices, machine.DTYPES[dtype], device)
    contenders = [
        Contender(name, recipes[name], recipes[name].default_rank(hidden), args.renewing)
        for name in names
    ]
    # The yardsticks come first, so that it is not they who find the memory gone.
    entering = sorted(contenders, key=lambda it: it.name not in (FUSED_ADAMW, FUSED_SGD))
    timing.race(entering, weights, args.repeats, lambda news: note(f"{shapes}, {dtype}: {news}"))
    medians = {contender.name: contender.median_seconds for contender in contenders}

    def ratio(name: str, other: str | None) -> float | None:
        seconds, other_seconds = medians[name], medians.get(other or "")
        return seconds / other_seconds if seconds and other_seconds else None

    return [
        {
            "shapes": shapes,
            "dtype": dtype,
            "optimizer": contender.name,
            "rank": contender.rank,
            "step_seconds": medians[contender.name],
            "time_vs_adamw": ratio(contender.name, FUSED_ADAMW),
            "time_vs_sgd": ratio(contender.name, FUSED_SGD),
            "peer": contender.recipe.peer,
            "time_vs_peer": ratio(contender.name, contender.recipe.peer),
            "state_bytes": contender.optimizer and timing.state_bytes(contender.optimizer),
            "peak_bytes": None if contender.error else contender.memory.peak_bytes,
            "error": contender.error,
        }
        for contender in contenders
    ]


def _table(rows: list[dict[str, Any]]) -> str:
    def times(ratio: float | None) -> str:
        return "" if ratio is None else f"{ratio:.2f}x"

    title = f"{rows[0]['shapes']}, {rows[0]['dtype']}"
    header = [title, "rank", "state", "peak", "step", "/ AdamW", "/ SGD", "/ peer", "peer"]
    body = [
        [
            row["optimizer"],
            str(row["rank"] or ""),
            format_bytes(row["state_bytes"]),
            format_bytes(row["peak_bytes"]),
            f"{row['step_seconds'] * 1e3:.2f} ms",
            times(row["time_vs_adamw"]),
            times(row["time_vs_sgd"]),
            times(row["time_vs_peer"]),
            row["peer"] if row["time_vs_peer"] else "",
        ]
        for row in rows
        if not row["error"]
    ]
    filled = [column for column in zip(header, *body, strict=True) if any(column[1:])]
    table = format_table(list(zip(*filled, strict=True))) if body else title
    failures = [f"{row['optimizer']} failed: {row['error']}" for row in rows if row["error"]]
    return "\n".join([table, *failures])
