"""Builds an optimizer from `TrainingArguments`."""

import ast
import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from slimstep import _optimizers as ours
from slimstep._native import _C
from slimstep._optim import foreign_keys
from slimstep._optim.base import Optimizer
from slimstep.hf import _int8_saving

_LAYERWISE = "_layerwise"
_OUTER_COMMA = re.compile(r",(?![^()\[\]]*[)\]])")


class _Choice(NamedTuple):
    cls: type[Optimizer]
    # What it is given: "targets" of the model, the "model", or Trainer's own "groups".
    takes: Literal["targets", "model", "groups"] = "targets"
    # The options that Trainer would add.
    options: Mapping[str, Any] = {}


_ADAFACTOR = {"relative_step": False, "scale_parameter": False}
_PROJECTED = {
    "apollo_adamw": _Choice(ours.APOLLOAdamW),
    "galore_adamw": _Choice(ours.GaLoreAdamW),
    "galore_adamw_8bit": _Choice(ours.GaLoreAdamW8bit),
    "galore_adafactor": _Choice(ours.GaLoreAdafactor, options=_ADAFACTOR),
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


class _Request(NamedTuple):
    choice: _Choice
    options: dict[str, Any]
    steps_in_backward: bool


def create_optimizer(
    model: nn.Module,
    training_args: Any,
    optimizer: type[Optimizer] | None = None,
    in_backward: bool = False,
    **options: Any,
) -> Optimizer:
    """An optimizer of `model`, for `Trainer(optimizers=(optimizer, None))`.

    `optimizer` is any of slimstep's classes, and takes the place of `training_args.optim`. It gets
    the arguments' rate and decay, and then `options`, which `help()` on that class lists. With
    `in_backward`, it steps during backward and holds no gradients.
    """
    choice, options, steps_in_backward = _request(training_args, optimizer, in_backward, options)
    _int8_saving.check(model, training_args)
    made = choice.cls(_trainers_groups(model) if choice.takes == "groups" else model, **options)
    if optimizer is None and (name := _name(training_args)).startswith("paged_"):
        foreign_keys.warn_of_no_paging(f"optim={name!r}")
    if steps_in_backward:
        # Trainer calls clip_grad_norm_ after backward even if it only wants to log the norm.
        max_norm = made.max_grad_norm or max(training_args.max_grad_norm or 0, 0) or math.inf
        handle = made.step_in_backward(_accumulation(training_args), max_norm, not in_backward)
        handle._ends_window = _EndOfWindow()
    if in_backward:
        # It would hold a 16-bit copy of every trained weight until the forward pass ends.
        torch.set_autocast_cache_enabled(False)
    _int8_saving.prepare(model, made)
    return made


class _EndOfWindow:
    """Trainer may end an epoch on a short window, and tells accelerate before the last backward."""

    def __init__(self) -> None:
        self._was_inside = False

    def __call__(self) -> bool | None:
        from accelerate.state import GradientState  # type: ignore[import-untyped]

        # It is also true wherever no Trainer sets it.
        is_last = bool(GradientState().sync_gradients)
        self._was_inside |= not is_last
        return is_last if self._was_inside else None


def optimizer_cls_and_kwargs(
    training_args: Any,
    optimizer: type[Optimizer] | None = None,
    in_backward: bool = False,
    **options: Any,
) -> tuple[Any, dict[str, Any]]:
    """For the `Trainer` argument of this name, which builds the optimizer once it has the model.

    `optimizer` is any of slimstep's classes, and takes the place of `training_args.optim`. It gets
    the arguments' rate and decay, and then `options`. With `in_backward`, it steps during backward
    and holds no gradients.
    """
    import transformers.trainer

    if not hasattr(transformers.trainer, "is_optimizer_factory"):
        raise RuntimeError(
            f"the Trainer of transformers {transformers.__version__} does not give the model to "
            "an optimizer's class. Upgrade transformers, or use slimstep.hf.create_optimizer"
        )
    _request(training_args, optimizer, in_backward, options)
    given = {"training_args": training_args, "optimizer": optimizer, "in_backward": in_backward}
    return _Factory, given | options


class _Factory:
    """Trainer gives the model only to a class that is not itself an optimizer."""

    def __call__(self, model: nn.Module, /, *_: Any, **keywords: Any) -> Optimizer:
        """axolotl's trainer passes its arguments too."""
        return create_optimizer(model, **keywords)


def _request(args: Any, cls: Any, in_backward: bool, given: dict[str, Any]) -> _Request:
    if not isinstance(in_backward, bool):
        raise TypeError(f"in_backward must be True or False, but it is {in_backward!r}")
    name = _name(args)
    if cls is None and name not in _CHOICES:
        raise ValueError(f"slimstep has no optim={name!r}; it has {', '.join(_CHOICES)}")
    choice = _CHOICES[name] if cls is None else _choice_of(cls)
    is_layerwise = cls is None and name.endswith(_LAYERWISE)
    if (in_backward or is_layerwise) and (obstacle := _layerwise_obstacle(args)):
        cause, remedy = f"optim={name!r}", f"use optim={name.removesuffix(_LAYERWISE)!r}"
        if not is_layerwise:
            cause, remedy = "in_backward=True", "leave in_backward out"
        raise ValueError(
            f"{cause} steps during backward, so it cannot work with {obstacle}, or {remedy}"
        )
    return _Request(choice, _options(choice, args) | given, in_backward or is_layerwise)


def _name(args: Any) -> str:
    return str(getattr(args.optim, "value", args.optim))


def _choice_of(cls: Any) -> _Choice:
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError(
            f"optimizer must be one of slimstep's classes, such as slimstep.Slim, but it is {cls!r}"
        )
    takes: Any = "targets" if "rank" in _C.Core(cls._preset).defaults() else "model"
    return _Choice(cls, takes, _ADAFACTOR if issubclass(cls, ours.GaLoreAdafactor) else {})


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
        return (
            "Trainer's DDP, FSDP or DeepSpeed, which average gradients later. Train in one process"
        )
    # transformers has had both names.
    for prefix in ("activation", "gradient"):
        keywords = getattr(args, f"{prefix}_checkpointing_kwargs", None) or {}
        if getattr(args, f"{prefix}_checkpointing", False) and keywords.get("use_reentrant"):
            return "reentrant checkpointing. Set use_reentrant to False"
    return None


def _options(choice: _Choice, args: Any) -> dict[str, Any]:
    options: dict[str, Any] = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    options |= choice.options
    if "betas" in _C.Core(choice.cls._preset).defaults():
        options |= {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if choice.takes == "targets":
        options["target_modules"] = _targets(args)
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
