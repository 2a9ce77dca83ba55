"""The text of `slimstep plan` for one device, made from its JSON result."""

from typing import Any

from slimstep.cli.common.formatting import format_bytes, format_table
from slimstep.cli.plan import savings
from slimstep.cli.plan.prediction import Setup

_PARTS = ("weights", "embeddings", "gradients", "state", "activations", "logits", "scratch", "peak")


def describe(result: dict[str, Any], setup: Setup) -> str:
    sections = [_heading(result, setup), _table(result)]
    if result["memory_bytes"]:
        sections += [_against_adamw(result["predictions"]), _advice(result)]
    return "\n\n".join(filter(None, sections))


def _heading(result: dict[str, Any], setup: Setup) -> str:
    flags = savings.flags(setup) + ["--ddp"] * setup.ddp
    if setup.accumulate > 1:
        flags.append(f"--accumulate {setup.accumulate}")
    lines = [
        f"Predicted memory for {result['model']}: {result['parameters']:,} {result['dtype']} "
        f"parameters, batches of {result['batch']} x {result['seq_len']} tokens",
        flags and f"With {' '.join(flags)}",
        "The parts are not all held at once, so the peak is below their sum.",
        "The weights include the embeddings and the head. lora is peft's, on all linear layers.",
        not result["activations_traced"]
        and "This model cannot be traced: its activations are a rough guess, from a LLaMA's.",
    ]
    return "\n".join(line for line in lines if isinstance(line, str))


def _table(result: dict[str, Any]) -> str:
    header = ["optimizer", "rank", *_PARTS] + ["largest batch"] * bool(result["memory_bytes"])
    rows = [
        [
            row["optimizer"],
            str(row["rank"] or "-"),
            *(format_bytes(row[f"{part}_bytes"]) for part in _PARTS),
            str(row["largest_batch"] or "none"),
        ][: len(header)]
        for row in filter(None, [*result["predictions"], result["lora"]])
    ]
    return format_table([header, *rows])


def _against_adamw(rows: list[dict[str, Any]]) -> str:
    adamw = next((row for row in rows if row["optimizer"] == "adamw"), None)
    best = min(rows, key=lambda row: (-row["largest_batch"], row["peak_bytes"]))
    if adamw is None or best["largest_batch"] <= adamw["largest_batch"]:
        return ""
    batch, adamw_batch = best["largest_batch"], adamw["largest_batch"]
    comparison = (
        f"{batch / adamw_batch:.1f} times adamw's {adamw_batch}"
        if adamw_batch
        else "where adamw has room for none"
    )
    freed = format_bytes(adamw["state_bytes"] - best["state_bytes"])
    return (
        f"{best['optimizer']} has {freed} less state than adamw. "
        f"That allows a batch of {batch}, {comparison}."
    )


def _advice(result: dict[str, Any]) -> str:
    whole, runtime = format_bytes(result["memory_bytes"]), format_bytes(result["runtime_bytes"])
    memory = f"{whole}, less {runtime} for torch"
    if not result["fits"]:
        return f"Nothing fits in {memory}: {result['remedy']}."
    lines = [f"What fits in {memory}, the least drastic first:"]
    for row in result["fits"]:
        lines.append(
            f"\n{' '.join([row['optimizer'], *row['flags']])}: "
            f"{format_bytes(row['peak_bytes'])}, largest batch {row['largest_batch']}"
        )
        lines += [f"    {line}" for line in row["code"]]
    fitting = {row["optimizer"] for row in result["fits"]}
    if rest := [r["optimizer"] for r in result["predictions"] if r["optimizer"] not in fitting]:
        lines.append(f"\nNo set-up fits for {', '.join(rest)}.")
    return "\n".join(lines)
