"""Draws `bench`'s rows: for each shape and type, a panel of times beside one of memory."""

from typing import Any

from slimstep.cli.bench.peers import FUSED_ADAMW, PEERS
from slimstep.cli.common.formatting import format_bytes

Row = dict[str, Any]

_OURS, _PEER = "C0", "C1"
_LABEL = {"textcoords": "offset points", "va": "center", "fontsize": 8}


def figure(heading: str, rows: list[Row]) -> Any:
    # Not pyplot, which would look for a display.
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    shapes, dtypes, names = (
        list(dict.fromkeys(row[key] for row in rows)) for key in ("shapes", "dtype", "optimizer")
    )
    size = (2 + 8 * len(dtypes), 0.8 + len(shapes) * (1 + 0.22 * len(names)))
    drawing = Figure(figsize=size, layout="constrained")
    grid = drawing.subplots(len(shapes), 2 * len(dtypes), sharey=True, squeeze=False)
    for shape, panels in zip(shapes, grid, strict=True):
        for dtype, times, memory in zip(dtypes, panels[::2], panels[1::2], strict=True):
            race = [row for row in rows if (row["shapes"], row["dtype"]) == (shape, dtype)]
            _draw_times(times, race)
            _draw_memory(memory, race)
            times.set_title(f"{shape}, {dtype}: a step", fontsize=10)
            memory.set_title(f"{shape}, {dtype}: peak memory", fontsize=10)
        panels[0].set_yticks(range(len(names)), names, fontsize=9)
        panels[0].set_ylim(len(names) - 0.4, -0.6)
    drawing.suptitle(heading, parse_math=False)
    keys = [
        Patch(color=_OURS, label="slimstep"),
        Patch(color=_PEER, label="others"),
        Patch(color="0.3", label="state"),
        Patch(color="0.3", alpha=0.35, label="temporaries"),
    ]
    drawing.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return drawing


def _color(row: Row) -> str:
    return _PEER if row["optimizer"] in PEERS else _OURS


def _draw_times(axes: Any, race: list[Row]) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    times = {row["optimizer"]: row["step_seconds"] * 1e3 for row in race if not row["error"]}
    for place, row in enumerate(race):
        if row["error"]:
            axes.text(0.02, place, "no result", transform=axes.get_yaxis_transform(), va="center")
            continue
        time = times[row["optimizer"]]
        # Dots and not bars, since a logarithmic axis has no zero to start from.
        axes.hlines(place, times.get(FUSED_ADAMW, time), time, _color(row), alpha=0.35)
        axes.plot(time, place, "o", color=_color(row), markersize=5)
        if ratio := row["time_vs_adamw"]:
            offset, side = (-6, "right") if ratio < 1 else (6, "left")
            axes.annotate(f"{ratio:.2f}×", (time, place), (offset, 0), ha=side, **_LABEL)
    if FUSED_ADAMW in times:
        axes.axvline(times[FUSED_ADAMW], color="0.5", linewidth=0.8, zorder=0)
    least, most = min(times.values(), default=1), max(times.values(), default=1)
    room = max(1.5, (most / least) ** 0.22)
    axes.set(xscale="log", xlim=(least / room, most * room))
    axes.set_xlabel("ms; the line is torch's fused AdamW")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if most / least < 30 else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def _draw_memory(axes: Any, race: list[Row]) -> None:
    for place, row in enumerate(race):
        if row["error"]:
            continue
        peak = row["peak_bytes"] / 1e6
        axes.barh(place, peak, color=_color(row), alpha=0.35)
        axes.barh(place, row["state_bytes"] / 1e6, color=_color(row))
        axes.annotate(format_bytes(row["peak_bytes"]), (peak, place), (3, 0), **_LABEL)
    most = max(row["peak_bytes"] or 1 for row in race) / 1e6
    axes.set(xlim=(0, 1.25 * most), xlabel="MB above weights and gradients")
