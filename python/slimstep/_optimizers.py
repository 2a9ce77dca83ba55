"""The optimizers. Their rules are in C++."""

from typing import Any

from torch import Tensor

from slimstep._optim.base import Optimizer, Params
from slimstep._optim.docstrings import ADAM, APOLLO, GALORE, PROJECTED, STACKED, with_options


def _arguments(given: dict[str, Any]) -> dict[str, Any]:
    """A constructor's `locals()` as keywords. Signatures list them for positional calls."""
    named = {key: it for key, it in given.items() if key not in ("self", "options", "__class__")}
    return named | dict(given["options"])


@with_options(STACKED)
class Slim(Optimizer):
    """One number of state for each row and each column, and one pass over the gradient.

    Use it at AdamW's learning rate, as in `Slim(model, lr=1e-4)`. `beta2` is the decay rate of
    those numbers. The main further options are `max_grad_norm`, `state_bits` and `seed`.
    """

    _preset = "slim"
    _uses_roles = True

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        beta2: float = 0.99,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        if options.get("target_modules") is not None:
            raise ValueError("target_modules picks what is projected, and Slim projects nothing")
        super().__init__(**_arguments(locals()))


@with_options(ADAM)
class AdamW(Optimizer):
    """`torch.optim.AdamW`'s rule in one fused pass, with smaller state if asked.

    The main further options are `max_grad_norm`, `state_bits` and `seed`. `amsgrad` must stay off.
    """

    _preset = "adamw"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**_arguments(locals()))


@with_options(ADAM, PROJECTED, STACKED, APOLLO)
class APOLLOAdamW(Optimizer):
    """APOLLO (Zhu et al. 2024): the gradient, scaled as Adam would scale a small projection of it.

    Start at `lr=3e-4` to fine-tune, and at 1e-2 to pre-train. The main further options are `rank`,
    `proj`, `scale`, `scale_type`, `update_proj_gap`, `target_modules`, `max_grad_norm`,
    `state_bits` and `seed`.
    """

    _preset = "apollo"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        scale_front: bool = False,
        disable_nl: bool = False,
        no_deprecation_warning: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**_arguments(locals()))


@with_options(ADAM, PROJECTED, STACKED, APOLLO)
class APOLLOMini(APOLLOAdamW):
    """APOLLO with almost no state for the matrices that it projects.

    It has the options of `APOLLOAdamW`, but defaults to `rank=1`, `scale_type="tensor"` and
    `scale=128`.
    """

    _preset = "apollo-mini"


@with_options(ADAM, PROJECTED, STACKED, GALORE)
class GaLoreAdamW(Optimizer):
    """GaLore (Zhao et al. 2024): Adam in the subspace of the gradient's leading singular vectors.

    Start at `lr=3e-4` to fine-tune, and at 1e-2 to pre-train. The main further options are `rank`,
    `scale`, `update_proj_gap`, `proj_type`, which may also be "full", `target_modules`,
    `max_grad_norm`, `state_bits` and `seed`.
    """

    _preset = "galore"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**_arguments(locals()))


@with_options(PROJECTED, STACKED)
class GaLoreAdafactor(Optimizer):
    """GaLore with Adafactor in Adam's place.

    `eps`, `clip_threshold`, `decay_rate`, `beta1`, `scale_parameter`, `relative_step` and
    `warmup_init` are those of transformers' Adafactor. The update is multiplied by `scale`, which
    defaults to 0.25. The main further options are `rank`, `update_proj_gap`, `target_modules`,
    `max_grad_norm`, `state_bits` and `seed`.
    """

    _preset = "galore-adafactor"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**_arguments(locals()))

    def _check_keys(self, group: dict[str, Any]) -> None:
        super()._check_keys(group)
        # Schedulers wrap `step`. Only AdafactorSchedule leaves no initial_lr, and it merely logs.
        if "step" in vars(self) and "initial_lr" not in group and group.get("relative_step"):
            group["lr"] = None

    def _get_lr(self, group: dict[str, Any], state: dict[str, Any]) -> float:
        """The rate of the group's first parameter, which transformers' AdafactorSchedule logs."""
        rate: float = group["lr"]
        if group["relative_step"]:
            step = state["step"]
            rate = min(1e-6 * step if group["warmup_init"] else 1e-2, step**-0.5)
        if group["scale_parameter"]:
            param = group["params"][0].detach()
            rate *= max(group["eps"][1], float(param.norm()) / param.numel() ** 0.5)
        return rate


@with_options()
class SCSAdamW(Optimizer):
    """AdamW with a conjugate subgradient in momentum's place.

    That is the shortest vector between the last direction and the new gradient, with at most
    `max_lambda` of the former. `beta2` and `eps` are AdamW's. The main further options are
    `max_grad_norm`, `state_bits` and `seed`.
    """

    _preset = "scs-adamw"

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        max_lambda: float = 0.9,
        **options: Any,
    ) -> None:
        super().__init__(**_arguments(locals()))


class _EightBit(Optimizer):
    """The defaults and the arguments that bitsandbytes' 8-bit optimizers have."""

    _preset_options = {"state_bits": 8}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        **options: Any,
    ) -> None:
        # 32 is the default in bitsandbytes too, whose 8-bit classes take no notice of it.
        keywords = _arguments(locals())
        if optim_bits == 32:
            del keywords["optim_bits"]
        super().__init__(**keywords)


@with_options(ADAM)
class AdamW8bit(_EightBit):
    """`AdamW` with a byte for each element of each moment.

    It has the options of `AdamW`, but defaults to `state_bits=8`. It takes bitsandbytes' arguments
    too.
    """

    _preset = "adamw"


@with_options(ADAM, PROJECTED, STACKED, GALORE)
class GaLoreAdamW8bit(_EightBit):
    """`GaLoreAdamW` with a byte for each element of each moment.

    It has the options of `GaLoreAdamW`, but defaults to `state_bits=8`. It takes bitsandbytes'
    arguments too.
    """

    _preset = "galore"


@with_options(ADAM, PROJECTED, STACKED, APOLLO)
class QAPOLLOAdamW(APOLLOAdamW):
    """APOLLO for a model that has been through `quantize_weights`.

    It has the options of `APOLLOAdamW`, but defaults to `state_bits=8`.
    """

    _preset_options = {"state_bits": 8}


@with_options(ADAM, PROJECTED, STACKED, GALORE)
class QGaLoreAdamW8bit(GaLoreAdamW8bit):
    """Q-GaLore (Zhang et al. 2024), for a model that has been through `quantize_weights`.

    It has the options of `GaLoreAdamW`, but defaults to `state_bits=8`, `basis_bits=4` and
    `lazy_renewal=True`.
    """

    _preset_options = {"state_bits": 8, "basis_bits": 4, "lazy_renewal": True}
