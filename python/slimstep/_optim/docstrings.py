"""What `help()` says of the options that several optimizers share."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from slimstep._native import _C

Class = TypeVar("Class", bound=type)

COMMON = """
params: A module, tensors, named tensors or groups. A module is sorted by `param_groups`.
lr: The learning rate.
weight_decay: Decoupled from the gradient, as in AdamW.
max_grad_norm: Clips the gradients' global norm inside the step.
state_bits: 32, 16 or 8 bits for each moment. None is 32 for fp32 weights, and else 16.
min_8bit_size: With 8 bits, smaller state stays in fp32.
stochastic_rounding: Rounds bf16 and fp16 weights at random, so that small updates count.
seed: Of the projections and the rounding noise. It counts only at a parameter's first step.
max_consecutive_skips: Raises after so many non-finite gradients in a row. None never does.
"""

ADAM = """
betas: The decay rates of the first and the second moment.
eps: Added to the root of the second moment.
"""

STACKED = """
stacked: Takes a 3-D weight as independent matrices. Experts get this by their role.
"""

PROJECTED = """
rank: Of the projection. Without one, hidden matrices get 128. A group's None projects nothing.
target_modules: With a module, the parts of names, or expressions, that are projected.
update_proj_gap: Steps between renewals of the projection.
proj_type: The side that is projected: "std", "reverse_std", "left" or "right".
svd_method: How a basis is found: "exact", "randomized" or "auto".
basis_bits: 32, 16 or 4 bits for a basis. None is 32 for fp32 weights, and else 16.
lazy_renewal: Renews a basis less often once it has stopped changing.
"""

APOLLO = """
proj: The projection: "random", the faster "sketch", or "svd".
scale: The update is multiplied by its square root.
scale_type: One scale for each "channel", or for the whole "tensor".
scale_front: Applies `scale` before the limiter, and not after it.
disable_nl: Turns off the limit on the growth of the update's norm.
correct_bias: Applies Adam's bias correction.
"""

GALORE = """
scale: The update is multiplied by it.
correct_bias: Applies Adam's bias correction.
"""


def with_options(*parts: str) -> Callable[[Class], Class]:
    """Ends the class's docstring with these options, and the common ones."""

    def extend(cls: Any) -> Any:
        defaults = _C.Core(cls._preset).defaults() | cls._preset_options
        in_signature = inspect.signature(cls).parameters
        listed = ""
        for line in (line for part in (COMMON, *parts) for line in part.strip().splitlines()):
            name, meaning = line.split(":", 1)
            default = "" if name in in_signature else f"={defaults.get(name)!r}"
            listed += f"    {name}{default}:{meaning}\n"
        cls.__doc__ = f"{inspect.cleandoc(cls.__doc__ or '')}\n\nOptions:\n{listed}"
        return cls

    return extend
