"""`check`'s cases that step an optimizer beside its reference rule."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import slimstep
from slimstep import _C
from slimstep import _reference as reference
from slimstep._optim.base import Optimizer
from slimstep.cli.check.comparison import (
    ARITHMETIC,
    STATE_BITS,
    WEIGHT_FORMATS,
    Case,
    compare,
    exact,
    label,
    noise,
    parameter,
    placed,
    rounding,
    set_gradient,
)

# P is on the right of a tall matrix and on the left of a wide one. Each side has an odd shape and
# an aligned one, which take different loops, and the aligned ones are more than one thread's task.
_MATRICES = [(277, 37), (35, 531), (272, 64), (64, 272)]
_ELEMENTWISE = [(35, 531), (272, 64), (1031,)]
# Slim's rows are shared by one warp or by several, or are too long to be kept.
_ROWS = [(277, 37), (130, 1024), (35, 2051), (3, 8704)]
# A side as long as a real model's, whose sums are made in parts.
_LONG = [(4200, 40), (40, 4200)]
# Small tensors share a launch.
_MANY = [(16 + index % 5, 20 - index % 7) for index in range(70)]
# The gradient's size in each step. The jump gives APOLLO's limiter work.
_GRADIENT_SIZES = (0.3, 2.0, 1.0)
# On CUDA, a dense product with a 16-bit gradient rounds its other operand to 16 bits too.
_SIXTEEN_BIT_PRODUCTS = 3e-2

# Updates as large as the weights stand out from 16-bit rounding. A large eps keeps the rule smooth
# where a gradient is near zero, and short memories make each step count in the state.
_COMMON = {"lr": 0.05, "weight_decay": 2.0}
_ADAM = {**_COMMON, "betas": (0.8, 0.9), "eps": 0.3}
_MINI = {**_ADAM, "scale_type": "tensor", "scale": 16.0}
_GALORE = {**_ADAM, "scale": 2.0}


@dataclass(frozen=True)
class Method:
    optimizer: type[Optimizer]
    rule: Any
    # What both take, and what only the optimizer does.
    options: dict[str, Any]
    projection: dict[str, Any] = field(default_factory=dict)
    # What a NaN in the last element holds still: all of the matrix, if the rule needs a reduction.
    skipped: Any = ...
    shapes: Sequence[tuple[int, ...]] = ()

    @property
    def has_dense_products(self) -> bool:
        return self.projection.get("rank", 1) > 1 and self.projection.get("proj") != "sketch"

    def build(self, params: list[Tensor], state_bits: int) -> Optimizer:
        options: dict[str, Any] = self.options | self.projection
        groups = [{"params": params}]
        return self.optimizer(groups, state_bits=state_bits, min_8bit_size=0, **options)


def _apollo(options: dict[str, Any], proj: str, rank: int) -> Method:
    projection = {"proj": proj, "rank": rank, "update_proj_gap": 2}
    return Method(slimstep.APOLLOAdamW, reference.Apollo, options, projection)


METHODS = {
    "slim": Method(
        slimstep.Slim, reference.Slim, _COMMON | {"beta2": 0.9}, skipped=-1, shapes=_ROWS
    ),
    "adamw": Method(slimstep.AdamW, reference.AdamW, _ADAM, skipped=(-1, -1)),
    "scs-adamw": Method(
        slimstep.SCSAdamW, reference.SCSAdamW, _COMMON | {"beta2": 0.9, "eps": 0.3}
    ),
    "apollo-mini": _apollo(_MINI, "random", rank=1),
    "apollo": _apollo(_ADAM, "random", rank=9),
    "apollo-sketch, rank 5": _apollo(_ADAM, "sketch", rank=5),
    "apollo-sketch, rank 32": _apollo(_ADAM, "sketch", rank=32),
    "galore": Method(slimstep.GaLoreAdamW, reference.GaLore, _GALORE, {"rank": 9}),
    "galore-adafactor": Method(
        slimstep.GaLoreAdafactor,
        reference.GaLoreAdafactor,
        {"lr": 0.5, "weight_decay": 2.0, "beta1": 0.5, "relative_step": False, "scale": 2.0},
        {"rank": 9},
    ),
}


def cases() -> Iterator[Case]:
    def case(name: str, weights: str, bits: int, extra: str = "", **changes: Any) -> Case:
        method = changes.pop("method", METHODS[name])
        changes.setdefault(
            "shapes", method.shapes or (_MATRICES if method.projection else _ELEMENTWISE)
        )
        title = f"{name}, {weights} weights, {bits}-bit state{extra and ', '}{extra}"
        return Case(title, partial(_follow_the_rule, method, weights, bits, **changes))

    for row, name in enumerate(METHODS):
        for column, weights in enumerate(WEIGHT_FORMATS):
            # Only the elementwise kernel reads weights and state together, and needs every pair.
            one = STATE_BITS[(row + column) % len(STATE_BITS)]
            yield from (
                case(name, weights, it) for it in (STATE_BITS if name == "adamw" else [one])
            )
    for name in ("apollo-mini", "apollo-sketch, rank 32"):
        method = METHODS[name]
        reverse = replace(method, options=method.options | {"proj_type": "reverse_std"})
        yield case(name, "bf16", 16, "many channels", shapes=_LONG)
        yield case(name, "fp32", 32, "long channels", shapes=_LONG, method=reverse)
    for name in ("slim", "adamw", "apollo-mini", "apollo-sketch, rank 5"):
        yield case(name, "fp32", 8, "many tensors", shapes=_MANY)
        yield case(name, "bf16", 16, "fp32 gradients", gradient_type=torch.float32)
    for name in METHODS:
        yield case(name, "fp32", 32, "clipped", max_grad_norm=100.0)
    for name in ("slim", "adamw", "scs-adamw", "apollo-mini", "apollo-sketch, rank 5"):
        yield Case(f"{name}, a gradient with a NaN", partial(_skip_a_nan, METHODS[name]))


def _follow_the_rule(
    method: Method,
    weights: str,
    state_bits: int,
    device: torch.device,
    shapes: Sequence[tuple[int, ...]],
    gradient_type: torch.dtype | None = None,
    max_grad_norm: float | None = None,
) -> None:
    params = [parameter(0.05 * noise(it, seed), weights, device) for seed, it in enumerate(shapes)]
    optimizer = method.build(params, state_bits)
    optimizer.max_grad_norm = max_grad_norm
    rules = [method.rule(exact(param), **method.options) for param in params]
    is_coarse = device.type == "cuda" and weights != "fp32" and method.has_dense_products
    tolerance = _SIXTEEN_BIT_PRODUCTS if is_coarse else ARITHMETIC
    for step, size in enumerate(_GRADIENT_SIZES, start=1):
        gradients = []
        for seed, param in enumerate(params, start=step * len(params)):
            gradient = placed(size * noise(param.shape, seed), gradient_type or param.dtype, device)
            gradients.append(exact(gradient))
            if gradient_type is None:
                param.grad = gradient
            else:
                _C.set_gradient(param, gradient)  # The setter refuses another type.
        optimizer.step()
        if max_grad_norm is not None:
            norm = torch.stack([it.norm() for it in gradients]).norm()
            gradients = [it * min(1, max_grad_norm / float(norm)) for it in gradients]
        for param, rule, gradient in zip(params, rules, gradients, strict=True):
            where = f"{label(param)} after step {step}"
            start = rule.weight.clone()
            rule.step(gradient, *([optimizer.projection(param)] if method.projection else []))
            allowed = rounding(rule.weight, param) + tolerance * (rule.weight - start).abs().max()
            # The rule goes on from what was stored, so that roundings do not add up.
            expected, rule.weight = rule.weight, exact(param)
            compare(f"the weight of {where}", rule.weight, expected, allowed)
            _compare_and_adopt_moments(rule, optimizer.state[param], tolerance, where)


def _compare_and_adopt_moments(
    rule: Any, state: dict[str, Any], tolerance: float, where: str
) -> None:
    # Projected state is channels x rank on either side.
    is_transposed = "rank" in state and (
        reference.side(state["rows"], state["cols"], rule.proj_type) == "left"
    )
    for key in ("exp_avg", "exp_avg_sq"):
        if key not in state:
            continue
        expected, actual = getattr(rule, key), reference.exact_moment(state, key)
        actual = (actual.mT if is_transposed else actual).reshape(expected.shape)
        allowed = rounding(expected, state[key]) + tolerance * expected.abs().max()
        compare(f"{key} of {where}", actual, expected, allowed)
        setattr(rule, key, actual)


def _skip_a_nan(method: Method, device: torch.device) -> None:
    params = [parameter(noise(shape, 0), "fp32", device) for shape in _MATRICES]
    starts = [exact(param) for param in params]
    for param in params:
        set_gradient(param, noise(param.shape, 1))[-1, -1] = torch.nan
    optimizer = method.build(params, state_bits=32)
    optimizer.param_groups[0]["weight_decay"] = 0.0
    optimizer.step()
    for param, start in zip(params, starts, strict=True):
        compare(
            f"the skipped weight of {label(param)}", param[method.skipped], start[method.skipped]
        )
    count = torch.tensor(optimizer.skipped_updates)
    compare("the count of skipped updates", count, torch.tensor(len(params)))
