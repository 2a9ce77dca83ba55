"""What `slimstep train` prints at its end, made from its JSON result."""

import shlex
from typing import Any

from slimstep.cli.common import launch
from slimstep.cli.common.formatting import format_bytes
from slimstep.cli.common.layout import RankLayout, torchrun_command


def stopped(result: dict[str, Any]) -> str:
    layout = RankLayout(result["dp"], result["fsdp"], result["tp"], result["pp"])
    command = ["train", "--resume", result["checkpoint"], *layout.flags().split()]
    if result["device"] != "cpu":
        command += ["--device", result["device"] if layout.size == 1 else "cuda"]
    if result["plot"]:
        command += ["--plot", result["plot"]]
    line = shlex.join(["slimstep", *command])
    if layout.size > launch.current().local_size:
        line = f"torchrun (its flags as before) -m {line}"
    elif layout.size > 1:
        line = torchrun_command(layout.size, command)
    return (
        f"Stopped after step {result['steps_done']} of {result['steps']}, and saved. To go on:\n"
        f"  {line}"
    )


def finished(result: dict[str, Any]) -> str:
    state, adamw = result["state_bytes"], result["adamw_state_bytes"]
    where = ", on the fullest rank" if result["ranks"] > 1 else ""
    lines = [
        f"Validation loss  {result['validation_loss']:.3f}",
        f"Optimizer state  {format_bytes(state)}, "
        f"{state / adamw:.1%} of AdamW's {format_bytes(adamw)}{where}",
        f"Peak memory      {format_bytes(result['peak_bytes'])}{where}",
    ]
    if result["critical_batch"]:
        lines.append(
            f"Batch            {result['last_batch']} sequences; "
            f"the critical size was about {result['critical_batch']}"
        )
    if result["bytes_sent"] is not None:
        lines.append(f"Gradients sent   {format_bytes(result['bytes_sent'])} by rank 0")
    if result["skipped_updates"]:
        lines.append(f"Skipped updates  {result['skipped_updates']}, for non-finite gradients")
    for label, key in (("Checkpoint", "checkpoint"), ("Model", "saved_model"), ("Plot", "plot")):
        if result[key]:
            in_shards = key == "checkpoint" and (result["ranks"] > 1 or result["radius"])
            more = ", with the .shards folder beside it" if in_shards else ""
            lines.append(f"{label:<17}{result[key]}{more}")
    return "\n".join(lines)
