"""Lets `Trainer` save and resume a model with int8 weights.

The model's files get floats, which open anywhere. Quantizing those again would not give the same
codes, so the optimizer's file has the int8 form of the weights that it trains.
"""

from typing import Any

import torch
from torch import Tensor, nn

from slimstep import _int8_export
from slimstep._int8 import Int8Weight

_KEY = "int8_weights"


def check(model: nn.Module, args: Any) -> None:
    if args.save_strategy != "no" and _has_int8(model) and not hasattr(model, "save_pretrained"):
        raise ValueError(
            "Trainer can save int8 weights only in a model that has save_pretrained. Set "
            "save_strategy='no', and save model.state_dict() with torch.save in a callback"
        )


def prepare(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if _has_int8(model):  # peft may have wrapped it since.
        _int8_export.install(model)
    weights = _TrainedWeights(model)
    optimizer.register_state_dict_post_hook(weights.save)
    optimizer.register_load_state_dict_pre_hook(weights.take)
    optimizer.register_load_state_dict_post_hook(weights.load)


def _has_int8(model: nn.Module) -> bool:
    return any(isinstance(param, Int8Weight) for param in model.parameters())


class _TrainedWeights:
    """Loading changes them only once the rest of the checkpoint has loaded."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._incoming: dict[str, Tensor] = {}

    def save(self, _: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
        # accelerate loads the state before the first step, which must not copy a whole model.
        if any(state_dict["state"].values()) and (own := self._own()):
            state_dict[_KEY] = {name: it.detach() for name, it in own.items()}

    def take(self, _: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
        self._incoming = state_dict.pop(_KEY, {})

    @torch.no_grad()
    def load(self, _: torch.optim.Optimizer) -> None:
        own, incoming, self._incoming = self._own(), self._incoming, {}
        for name in own.keys() & incoming.keys():
            own[name].copy_(incoming[name])

    def _own(self) -> dict[str, Tensor]:
        named = self._model.named_parameters()
        return {name: it for name, it in named if isinstance(it, Int8Weight) and it.requires_grad}
