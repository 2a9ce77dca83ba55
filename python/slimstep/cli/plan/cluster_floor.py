"""The fewest devices that could hold a model's weights, gradients and optimizer state."""

import math
from typing import Any

from slimstep.cli.common.formatting import format_bytes, format_table
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.plan.prediction import Setup

# The smallest model of Dash et al. 2023, "Optimizing Distributed Training on Frontier for Large
# Language Models", has 22 billion. Below this, one device is still the usual question.
LARGE_MODEL = 20 * 10**9
_FRONTIER_DEVICE_BYTES = 64 * 10**9
# Bytes a parameter of mixed-precision Adam, as that paper counts them.
_FRONTIER = {"weights": 6, "gradients": 4, "state": 4}
_FRONTIER_LABEL = "reference: Frontier paper"


def floor(model: Any, setups: list[Setup], memory: int | None) -> dict[str, Any]:
    parameters = sum(param.numel() for param in model.parameters())
    weights = sum(param.nbytes for param in model.parameters())
    memory = memory or _FRONTIER_DEVICE_BYTES

    def row(name: str, parts: dict[str, int]) -> dict[str, Any]:
        total = sum(parts.values())
        return {
            "name": name,
            **{f"{part}_bytes": size for part, size in parts.items()},
            "total_bytes": total,
            "bytes_per_parameter": total / parameters,
            "devices": math.ceil(total / memory),
        }

    def ours(setup: Setup) -> dict[str, int]:
        recipe = OPTIMIZERS[setup.optimizer]
        optimizer: Any = recipe.build(model, recipe.lr, setup.rank)
        report = optimizer.memory_report()
        return {"weights": weights, "gradients": report.gradient_bytes, "state": report.state_bytes}

    reference = {part: each * parameters for part, each in _FRONTIER.items()}
    return {
        "device_bytes": memory,
        "reference": row(_FRONTIER_LABEL, reference),
        "optimizers": [row(setup.optimizer, ours(setup)) for setup in setups],
    }


def describe(result: dict[str, Any], dtype: str) -> str:
    parts = [*_FRONTIER, "total"]
    rows = [
        [
            row["name"],
            *(format_bytes(row[f"{part}_bytes"]) for part in parts),
            f"{row['bytes_per_parameter']:.1f}",
            f"{row['devices']:,}",
        ]
        for row in (result["reference"], *result["optimizers"])
    ]
    return "\n\n".join(
        [
            f"The fewest devices of {format_bytes(result['device_bytes'])}, predicted as if all "
            "were cut evenly and activations took nothing:",
            format_table([["optimizer", *parts, "bytes a parameter", "devices"], *rows]),
            f"The reference is not ours: it is mixed-precision Adam at {sum(_FRONTIER.values())} "
            f"bytes a parameter, or {sum(_FRONTIER.values())} TB a trillion,\n"
            f"as Dash et al. (2023) count it. Our rows are in {dtype}"
            + (", and --dtype bf16 about halves them." if dtype == "fp32" else "."),
        ]
    )
