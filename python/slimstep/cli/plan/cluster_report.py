"""The result of `slimstep plan --devices`, as JSON and as text."""

from dataclasses import asdict
from typing import Any

from slimstep.cli.common.formatting import format_bytes, format_table
from slimstep.cli.common.layout import RankLayout
from slimstep.cli.plan.cluster import Forecast
from slimstep.cli.plan.prediction import Setup

# The rows of the table are shared among the optimizers.
_ROWS = 12
_LEAST_ROWS_EACH = 2
_SIZES = ("dp", "fsdp", "tp", "pp", "batch", "accumulate")


def entry(
    setup: Setup, fitting: list[Forecast], smallest: Forecast, optimizers: int
) -> dict[str, Any]:
    shown = fitting[: max(_LEAST_ROWS_EACH, _ROWS // optimizers)]
    return {
        "optimizer": setup.optimizer,
        "rank": setup.rank,
        "layouts_that_fit": len(fitting),
        "layouts": [_layout(forecast) for forecast in shown],
        "smallest": _layout(smallest),
    }


def _layout(forecast: Forecast) -> dict[str, Any]:
    return {
        **asdict(forecast.layout),
        "batch": forecast.work.rows * forecast.layout.data_ranks,
        "accumulate": forecast.work.passes,
        **{f"{part}_bytes": size for part, size in asdict(forecast.memory).items()},
        "idle_share": forecast.idle_share,
        "bytes_sent": sum(forecast.sent.values()),
        "bytes_sent_by_axis": forecast.sent,
        "bytes_sent_across_nodes": forecast.sent_across_nodes,
        "extra_bytes_sent_in_renewal": forecast.sent_in_renewal,
    }


def describe(result: dict[str, Any]) -> str:
    return "\n\n".join(filter(None, [_heading(result), _table(result), _misses(result)]))


def _heading(result: dict[str, Any]) -> str:
    memory = result["memory_bytes"]
    flags = ["--checkpoint-activations"] * result["checkpoint_activations"]
    flags += [f"--radius {result['radius']}"] * bool(result["radius"])
    lines = [
        f"Predicted layouts for {result['model']}: {result['parameters']:,} {result['dtype']} "
        f"parameters, steps of {result['sequences']:,} x {result['seq_len']} tokens",
        f"On {result['devices']:,} device{'s' * (result['devices'] > 1)} in nodes of "
        f"{result['node_size']}, "
        + (
            f"each of {format_bytes(memory)}, "
            f"less {format_bytes(result['runtime_bytes'])} for torch"
            if memory
            else "with no limit on memory: --memory sets one"
        ),
    ]
    if flags:
        lines.append(f"With {' '.join(flags)}")
    if not result["activations_traced"]:
        lines.append("This model cannot be traced: its activations are a rough guess.")
    return "\n".join(lines)


def _table(result: dict[str, Any]) -> str:
    header = ["optimizer", *_SIZES, "memory", "idle", "sent a step", "across nodes"]
    rows = [
        [
            each["optimizer"],
            *(str(row[size]) for size in _SIZES),
            format_bytes(row["peak_bytes"]),
            f"{row['idle_share']:.1%}",
            format_bytes(row["bytes_sent"]),
            format_bytes(row["bytes_sent_across_nodes"]),
        ]
        for each in result["predictions"]
        for row in each["layouts"]
    ]
    if not rows:
        return ""
    is_several = len(result["predictions"]) > 1
    fitting = sum(each["layouts_that_fit"] for each in result["predictions"])
    return (
        f"{format_table([header, *rows])}\n\n"
        f"Best first, {len(rows)} of the {fitting:,} that fit. "
        "Memory and bytes are for one device, and are predictions."
        + ("\nEach optimizer is ranked apart; name one --optimizer to see more." * is_several)
    )


def _misses(result: dict[str, Any]) -> str:
    lines = []
    for each in result["predictions"]:
        if not each["layouts"]:
            row = each["smallest"]
            flags = RankLayout(*(row[size] for size in _SIZES[:4])).flags() or "one device"
            lines.append(
                f"No layout fits for {each['optimizer']}: the smallest, {flags}, is predicted "
                f"to take {format_bytes(row['peak_bytes'])}."
            )
    if lines:
        levers = ["--dtype bf16"] * (result["dtype"] == "fp32")
        levers += ["--checkpoint-activations"] * (not result["checkpoint_activations"])
        lines.append(f"Try {', '.join([*levers, 'a shorter --seq-len'])} or more --devices.")
    return "\n".join(lines)
