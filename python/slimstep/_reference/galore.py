"""GaLore, with Adam or Adafactor inside."""

from dataclasses import dataclass

import torch
from torch import Tensor

from slimstep._reference.rules import AdamParts, as_matrices, side

Projection = Tensor | tuple[Tensor, Tensor]


def factors(grad: Tensor, projection: Projection, proj_type: str) -> tuple[Tensor, Tensor]:
    """The P and Q of R = Pᵀ G Q. The side that is not projected has the identity."""
    rows, columns = grad.shape[-2:]
    if isinstance(projection, tuple):
        left, right = projection
    elif side(rows, columns, proj_type) == "left":
        left, right = projection, torch.eye(columns)
    else:
        left, right = torch.eye(rows), projection
    return left.cpu().double(), right.cpu().double()


def rms(matrices: Tensor) -> Tensor:
    return matrices.square().mean(dim=(-2, -1), keepdim=True).sqrt()


@dataclass
class GaLore(AdamParts):
    """Adam runs on a projection of the gradient, and its update is projected back."""

    proj_type: str = "std"
    scale: float = 0.25
    stacked: bool = False

    def step(self, grad: Tensor, projection: Projection) -> None:
        self.t += 1
        grad = as_matrices(grad.cpu().double(), self.stacked)
        left, right = factors(grad, projection, self.proj_type)
        normalized = self.normalize(left.mT @ grad @ right, self.eps)
        self.move(self.scale * left @ normalized @ right.mT)
        self.decay()


@dataclass
class GaLoreAdafactor:
    """transformers' Adafactor runs on a projection of the gradient.

    The step is relative to the size of the whole weight, and decay comes before the update.
    """

    weight: Tensor
    lr: float | None = None
    eps: tuple[float, float] = (1e-30, 1e-3)
    clip_threshold: float = 1.0
    decay_rate: float = -0.8
    beta1: float | None = None
    weight_decay: float = 0.0
    scale_parameter: bool = True
    relative_step: bool = True
    warmup_init: bool = False
    proj_type: str = "std"
    scale: float = 0.25
    stacked: bool = False

    def __post_init__(self) -> None:
        self.weight = self.weight.detach().to("cpu", torch.float64, copy=True).contiguous()
        self.t = 0
        self.rows = self.columns = self.exp_avg = torch.zeros((), dtype=torch.float64)

    def step_size(self, weight: Tensor) -> Tensor | float:
        lr = self.lr
        if self.relative_step:
            lr = min(1e-6 * self.t if self.warmup_init else 1e-2, self.t**-0.5)
        assert lr is not None
        return lr * rms(weight).clamp(min=self.eps[1]) if self.scale_parameter else lr

    def normalize(self, x: Tensor) -> Tensor:
        """Divides by a rank-1 estimate of the root of the second moment, then clips."""
        beta2: float = 1 - self.t**self.decay_rate
        squares = x**2 + self.eps[0]
        self.rows = beta2 * self.rows + (1 - beta2) * squares.mean(dim=-1, keepdim=True)
        self.columns = beta2 * self.columns + (1 - beta2) * squares.mean(dim=-2, keepdim=True)
        second_moment = self.rows / self.rows.mean(dim=-2, keepdim=True) * self.columns
        update = x / second_moment.sqrt()
        return update / (rms(update) / self.clip_threshold).clamp(min=1)

    def step(self, grad: Tensor, projection: Projection) -> None:
        self.t += 1
        weight = as_matrices(self.weight, self.stacked)
        grad = as_matrices(grad.cpu().double(), self.stacked)
        left, right = factors(grad, projection, self.proj_type)

        lr = self.step_size(weight)
        update = lr * self.normalize(left.mT @ grad @ right)
        if self.beta1 is not None:
            update = self.exp_avg = self.beta1 * self.exp_avg + (1 - self.beta1) * update

        weight *= 1 - lr * self.weight_decay
        weight -= self.scale * left @ update @ right.mT
