"""Makes `save_pretrained` write a model's int8 weights as floats."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from slimstep._int8 import Int8Weight


def install(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = partial(_save_as_floats, module)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        if getattr(vars(module).get("save_pretrained"), "func", None) is _save_as_floats:
            del vars(module)["save_pretrained"]


# A model that is pickled whole names this function.
def _save_as_floats(model: Any, save_directory: Any, *args: Any, **keywords: Any) -> Any:
    folder, weights = Path(save_directory), keywords.get("state_dict") or model.state_dict()
    encoded = {name for name, it in weights.items() if isinstance(it, Int8Weight)}
    if hasattr(model, "get_base_model"):  # peft saves only its own copies of layers.
        encoded = {name for name in encoded if "modules_to_save" in name.split(".")}
    elif encoded and folder.name.startswith("checkpoint-"):
        # Trainer would resume without the layers that transformers renames, such as routers.
        keywords.setdefault("save_original_format", False)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        floats = {name: _mapped(weights[name], Path(scratch, name)) for name in encoded}
        keywords["state_dict"] = {**weights, **floats}
        return type(model).save_pretrained(model, save_directory, *args, **keywords)


def _mapped(weight: Int8Weight, scratch: Path) -> Tensor:
    """A model that is trained in int8 may not fit in memory as floats."""
    with scratch.open("wb") as file:
        torch.save(weight.decoded().cpu(), file)
    mapped: Tensor = torch.load(scratch, weights_only=True, mmap=True)
    scratch.unlink()
    return mapped
