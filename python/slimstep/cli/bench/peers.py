"""Other people's optimizers, set up as ours are so that the two can be compared."""

import importlib
from dataclasses import replace
from typing import Any

import torch

import slimstep
from slimstep.cli.common.optimizers import (
    ADAFACTOR_AS_ADAM,
    Builder,
    ModelOrGroups,
    Recipe,
    apollo_rank,
    quarter_rank,
)


def _plain_groups(params: ModelOrGroups, projection: dict[str, Any]) -> list[dict[str, Any]]:
    """Our split of the parameters, with `projection` on the matrices and none of our keys."""
    if not isinstance(params, torch.nn.Module):
        return [{"params": group["params"], **projection} for group in params]
    return [
        {"params": group["params"], "name": group["name"]}
        | (projection if group["name"] == "matrices" else {})
        for group in slimstep.param_groups(params)
    ]


def _peer(path: str, group_keys: dict[str, Any] | None = None, **arguments: Any) -> Builder:
    """`path` names the class. With `group_keys`, the matrices are projected."""

    def build(params: ModelOrGroups, lr: float, rank: int | None) -> torch.optim.Optimizer:
        module, _, class_name = path.rpartition(".")
        common = {"rank": rank, "update_proj_gap": 200, "proj_type": "std"}
        groups = _plain_groups(params, common | group_keys if group_keys else {})
        optimizer: torch.optim.Optimizer = getattr(importlib.import_module(module), class_name)(
            groups, lr=lr, weight_decay=0.0, **arguments
        )
        return optimizer

    return build


def _apollo(scale_type: str, scale: float) -> Builder:
    keys = {"proj": "random", "scale_type": scale_type, "scale": scale}
    return _peer("apollo_torch.APOLLOAdamW", keys)


def _galore(class_name: str, **arguments: Any) -> Recipe:
    build = _peer(f"galore_torch.{class_name}", {"scale": 0.25}, **arguments)
    return Recipe(build, 1e-2, quarter_rank, needs="galore_torch")


FUSED_ADAMW = "torch-adamw"
FUSED_SGD = "torch-sgd"

PEERS = {
    FUSED_ADAMW: Recipe(_peer("torch.optim.AdamW", fused=True), 2e-3),
    FUSED_SGD: Recipe(_peer("torch.optim.SGD", fused=True), 1e-2),
    "torch-adafactor": Recipe(_peer("torch.optim.Adafactor"), 1e-2),
    "apollo-torch-mini": Recipe(_apollo("tensor", 128), 1e-2, 1, needs="apollo_torch"),
    "apollo-torch": Recipe(_apollo("channel", 1), 1e-2, apollo_rank, needs="apollo_torch"),
    "galore-torch": _galore("GaLoreAdamW", no_deprecation_warning=True),
    # Its step waits for a GPU, wherever the weights are.
    "galore-torch-8bit": replace(_galore("GaLoreAdamW8bit"), devices=("cuda",)),
    "galore-torch-adafactor": _galore("GaLoreAdafactor", **ADAFACTOR_AS_ADAM),
    "bitsandbytes-8bit": Recipe(_peer("bitsandbytes.optim.AdamW8bit"), 2e-3, needs="bitsandbytes"),
    "torchao-8bit": Recipe(_peer("torchao.optim.AdamW8bit"), 2e-3, needs="torchao"),
    # Like ours, with no master weights; its default for them raises on fp32 parameters.
    "flashoptim-8bit": Recipe(
        _peer("flashoptim.FlashAdamW", master_weight_bits=None),
        2e-3,
        needs="flashoptim",
        devices=("cuda",),
    ),
}
