"""A trainer's state of version 1, in today's form."""

from typing import Any

import torch

from slimstep.temporal._model import Model

_NEW_WEIGHT = "as_activity.weight"


def from_version_1(
    state: dict[str, Any], model: Model, optimizer: torch.optim.Optimizer
) -> dict[str, Any]:
    """Its model knew nothing of popularity. With those weights at zero, it predicts as it did."""
    scores = state.get("validation_mrr")
    best_epoch = 1 + scores.index(max(scores)) if scores else 0
    state = state | {"best_epoch": best_epoch, "best_ranked_against": None}
    if model.as_activity is None or not {"model", "best_model", "optimizer"} <= state.keys():
        return state
    weight = model.as_activity.weight
    for part in ("model", "best_model"):
        state[part] = {_NEW_WEIGHT: torch.zeros_like(weight)} | state[part]
    groups = [dict(it) for it in state["optimizer"]["param_groups"]]
    unused_number = sum(len(it["params"]) for it in groups)
    for saved, own in zip(groups, optimizer.param_groups, strict=False):
        for place, param in enumerate(own["params"]):
            if param is weight and len(saved["params"]) < len(own["params"]):
                for key, value in (("params", unused_number), ("param_names", _NEW_WEIGHT)):
                    if key in saved:
                        saved[key] = [*saved[key][:place], value, *saved[key][place:]]
    return state | {"optimizer": state["optimizer"] | {"param_groups": groups}}
