"""16-bit linear layers at fp32's speed, on a CPU that has no instructions for them.

torch's own products are tens to hundreds of times slower there. The weights stay in 16 bits.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slimstep import _C
from slimstep._optim.linear_layers import PLAIN_FORWARDS
from slimstep._optim.roles import is_conv1d
from slimstep._torch_compat import has_native_cpu_products


class TiledLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _C.linear(input, self.weight, self.bias)


def speed_up(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    if device.type != "cpu" or dtype == torch.float32 or has_native_cpu_products(dtype):
        return
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = TiledLinear
        elif is_conv1d(module):
            # It keeps its class, by whose name its weight is known as a matrix.
            module.forward = partial(_tiled_conv1d, module)


def _tiled_conv1d(module: Any, input: Tensor) -> Tensor:
    return _C.linear(input, module.weight.t(), module.bias)


PLAIN_FORWARDS.update((TiledLinear.forward, _tiled_conv1d))
