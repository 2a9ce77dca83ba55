"""slimstep's optimizers under transformers' `Trainer`, from the `TrainingArguments` you have."""

import ast
import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torch import nn

from slimstep import _optimizers as ours
from slimstep._int8 import Int8Weight
from slimstep._optim import foreign_keys
from slimstep._optim.base import Optimizer

__all__ = ["create_optimizer", "optimizer_cls_and_kwargs"]

_LAYERWISE = "_layerwise"
_OUTER_COMMA = re.compile(r",(?![^()\[\]]*[)\]])")


class _Choice(NamedTuple):
    cls: type[Optimizer]
    # What it is given: "targets" of the model, the "model", or Trainer's own "groups".
    takes: Literal["targets", "model", "groups"] = "targets"
    # Whether it has Adam's betas and eps, and the options that Trainer would add.
    is_adam: bool = True
    options: Mapping[str, Any] = {}


_ADAFACTOR = {"relative_step": False, "scale_parameter": False}
_PROJECTED = {
    "apollo_adamw": _Choice(ours.APOLLOAdamW),
    "galore_adamw": _Choice(ours.GaLoreAdamW),
    "galore_adamw_8bit": _Choice(ours.GaLoreAdamW8bit),
    "galore_adafactor": _Choice(ours.GaLoreAdafactor, is_adam=False, options=_ADAFACTOR),
}
_CHOICES = {
    **_PROJECTED,
    **{name + _LAYERWISE: choice for name, choice in _PROJECTED.items()},
    "adamw_torch": _Choice(ours.AdamW, "groups"),
    "adamw_torch_fused": _Choice(ours.AdamW, "groups"),
    "adamw_8bit": _Choice(ours.AdamW8bit, "model"),
    "adamw_bnb_8bit": _Choice(ours.AdamW8bit, "model"),
    "paged_adamw_32bit": _Choice(ours.AdamW, "groups", options={"state_bits": 32}),
    "paged_adamw_8bit": _Choice(ours.AdamW8bit, "model"),
}


def create_optimizer(model: nn.Module, training_args: Any) -> Optimizer:
    """For `Trainer(optimizers=(optimizer, None))`."""
    name = _checked_name(training_args)
    _refuse_int8_checkpoints(model, training_args)
    choice, options = _CHOICES[name], _options(name, training_args)
    if choice.takes == "targets":
        options["target_modules"] = _targets(training_args)
    optimizer = choice.cls(
        _trainers_groups(model) if choice.takes == "groups" else model, **options
    )
    if name.startswith("paged_"):
        foreign_keys.warn_of_no_paging(f"optim={name!r}")
    if name.endswith(_LAYERWISE):
        # Trainer calls clip_grad_norm_ after backward even if it only wants to log the norm.
        max_norm = training_args.max_grad_norm or 0
        steps = _accumulation(training_args)
        handle = optimizer.step_in_backward(steps, max_norm if max_norm > 0 else math.inf)
        handle._ends_window = _EndOfWindow()
    return optimizer


class _EndOfWindow:
    """Trainer may end an epoch on a short window, and tells accelerate before the last backward."""

    def __init__(self) -> None:
        self._was_inside = False

    def __call__(self) -> bool:
        from accelerate.state import GradientState  # type: ignore[import-untyped]

        # It is also true wherever no Trainer sets it.
        is_last = bool(GradientState().sync_gradients)
        was_inside, self._was_inside = self._was_inside, self._was_inside or not is_last
        return is_last and was_inside


def optimizer_cls_and_kwargs(training_args: Any) -> tuple[Any, dict[str, Any]]:
    """For the `Trainer` argument of this name, which builds the optimizer once it has the model."""
    import transformers.trainer

    if not hasattr(transformers.trainer, "is_optimizer_factory"):
        raise RuntimeError(
            f"the Trainer of transformers {transformers.__version__} does not give the model to "
            "an optimizer's class. Upgrade transformers, or use slimstep.hf.create_optimizer"
        )
    _options(_checked_name(training_args), training_args)
    return _Factory, {"training_args": training_args}


class _Factory:
    """Trainer gives the model only to a class that is not itself an optimizer."""

    def __call__(self, model: nn.Module, training_args: Any) -> Optimizer:
        return create_optimizer(model, training_args)


def _checked_name(args: Any) -> str:
    name = str(getattr(args.optim, "value", args.optim))
    if name not in _CHOICES:
        raise ValueError(f"slimstep has no optim={name!r}; it has {', '.join(_CHOICES)}")
    if name.endswith(_LAYERWISE) and (obstacle := _layerwise_obstacle(args)):
        raise ValueError(
            f"optim={name!r} steps during backward, so it cannot work with {obstacle}, or use "
            f"optim={name.removesuffix(_LAYERWISE)!r}"
        )
    return name


def _accumulation(args: Any) -> int:
    """Trainer copies accelerate's setting into the arguments only once it is made."""
    accelerates = getattr(args.accelerator_config, "gradient_accumulation_kwargs", None) or {}
    return int(accelerates.get("num_steps", args.gradient_accumulation_steps))


def _layerwise_obstacle(args: Any) -> str | None:
    if args.fp16 or getattr(args, "mixed_precision", None) == "fp16":
        return "fp16, whose gradients are scaled. Set bf16=True instead"
    if args.auto_find_batch_size:
        return "auto_find_batch_size, which starts again after weights have changed. Unset it"
    if args.world_size > 1 or args.deepspeed or args.fsdp:
        return "DDP, FSDP or DeepSpeed, which average gradients later. Train in one process"
    # transformers has had both names.
    for prefix in ("activation", "gradient"):
        keywords = getattr(args, f"{prefix}_checkpointing_kwargs", None) or {}
        if getattr(args, f"{prefix}_checkpointing", False) and keywords.get("use_reentrant"):
            return "reentrant checkpointing. Set use_reentrant to False"
    return None


def _refuse_int8_checkpoints(model: nn.Module, args: Any) -> None:
    if args.save_strategy != "no" and any(isinstance(p, Int8Weight) for p in model.parameters()):
        raise ValueError(
            "Trainer cannot save int8 weights, and would fail at its first checkpoint. Set "
            "save_strategy='no', and save model.state_dict() with torch.save in a callback"
        )


def _options(name: str, args: Any) -> dict[str, Any]:
    options: dict[str, Any] = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    options |= _CHOICES[name].options
    if _CHOICES[name].is_adam:
        options |= {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    for entry in filter(str.strip, _OUTER_COMMA.split(args.optim_args or "")):
        key, equals, text = map(str.strip, entry.partition("="))
        if not equals:
            raise ValueError(f"optim_args must be like 'rank=64, scale=2', but it has {entry!r}")
        options[key] = _parsed(text)
    return options


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.capitalize())
    return text


def _targets(args: Any) -> Any:
    targets = args.optim_target_modules
    if not isinstance(targets, str):
        return targets
    # To Trainer, one string is an expression that must match a whole name.
    return None if targets.replace("_", "-") == "all-linear" else f"^(?:{targets})$"


def _trainers_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The two groups that Trainer gives torch's AdamW, so that its checkpoints load."""
    from transformers import Trainer

    trainer: Any = Trainer
    decayed = set(trainer.get_decay_parameter_names(None, model))
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return [
        {"params": [p for name, p in trained if name in decayed]},
        {"params": [p for name, p in trained if name not in decayed], "weight_decay": 0.0},
    ]
