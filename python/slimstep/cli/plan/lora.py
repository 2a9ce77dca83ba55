"""A model as peft's LoRA would train it, to compare with."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from slimstep._optim.roles import is_conv1d

RANK = 16


def with_adapters(outline: Any) -> Any:
    """A frozen copy of a model on the meta device, with fp32 adapters on all linear layers."""
    model = copy.deepcopy(outline).requires_grad_(False)
    head = model.get_output_embeddings()
    for layer in model.modules():
        if layer is not head and (isinstance(layer, nn.Linear) or is_conv1d(layer)):
            outputs, inputs = layer.weight.shape[:: -1 if is_conv1d(layer) else 1]
            layer.lora_down = nn.Parameter(torch.empty(inputs, RANK, device="meta"))
            layer.lora_up = nn.Parameter(torch.empty(RANK, outputs, device="meta"))
            layer.register_forward_hook(_add_adapter)
    return model


def _add_adapter(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Any:
    return (output + inputs[0].float() @ layer.lora_down @ layer.lora_up).to(output.dtype)
