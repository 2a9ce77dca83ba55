"""AdamW, APOLLO and SCSAdamW.

The projection is an argument of `step`, so the same rule checks every kind of projection: its
callers feed it `opt.projection(p)`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

TINY = 1e-8  # keeps APOLLO's ratios of norms finite
MAX_GROWTH = 1.01  # how much an update's norm may grow in one step


def as_matrices(tensor: Tensor, stacked: bool = False) -> Tensor:
    """The tensor as (matrices, rows, columns). Unless stacked, it is first dimension x the rest."""
    return tensor if stacked else tensor.reshape(1, tensor.shape[0], -1)


def side(rows: int, columns: int, proj_type: str = "std") -> str:
    """Where P multiplies the gradient: "right" reduces the columns and "left" the rows."""
    if proj_type == "std":
        return "right" if rows >= columns else "left"
    if proj_type == "reverse_std":
        return "left" if rows >= columns else "right"
    return proj_type


def svd_basis(grad: Tensor, rank: int, which: str) -> Tensor:
    """The top left or right singular vectors of a matrix, as columns."""
    left, _, right = torch.linalg.svd(grad.double(), full_matrices=False)
    vectors: Tensor = left if which == "left" else right.mT
    return vectors[..., :rank]


def norm(tensor: Tensor, dim: int | tuple[int, ...] = (-2, -1)) -> Tensor:
    """The Euclidean norm of each matrix, or along `dim`, in a shape that broadcasts."""
    return tensor.square().sum(dim=dim, keepdim=True).sqrt()


@dataclass
class AdamParts:
    """One weight and its moments, and the parts that the rules below put together."""

    weight: Tensor
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6
    weight_decay: float = 0.0
    correct_bias: bool = True

    def __post_init__(self) -> None:
        self.weight = self.weight.detach().to("cpu", torch.float64, copy=True)
        self.t = 0
        self.exp_avg = self.exp_avg_sq = torch.zeros((), dtype=torch.float64)

    def normalize(self, x: Tensor, eps: float) -> Tensor:
        """Advances both moments by `x` and returns N = M / (sqrt(V) + eps)."""
        beta1, beta2 = self.betas
        self.exp_avg = beta1 * self.exp_avg + (1 - beta1) * x
        self.exp_avg_sq = beta2 * self.exp_avg_sq + (1 - beta2) * x**2
        return self.exp_avg / (self.exp_avg_sq.sqrt() + eps)

    def step_size(self) -> float:
        if not self.correct_bias:
            return self.lr
        beta1, beta2 = self.betas
        return self.lr * math.sqrt(1 - beta2**self.t) / (1 - beta1**self.t)

    def move(self, update: Tensor) -> None:
        self.weight -= self.step_size() * update.reshape(self.weight.shape)

    def decay(self) -> None:
        self.weight *= 1 - self.lr * self.weight_decay


class Adam(AdamParts):
    """As the projected optimizers treat a parameter that they do not project."""

    def step(self, grad: Tensor) -> None:
        self.t += 1
        self.move(self.normalize(grad.cpu().double(), self.eps))
        self.decay()


@dataclass
class AdamW(AdamParts):
    """The conventions of `torch.optim.AdamW`: decay comes first, and eps is bias-corrected."""

    eps: float = 1e-8
    weight_decay: float = 1e-2

    def step(self, grad: Tensor) -> None:
        self.t += 1
        self.decay()
        eps = self.eps * math.sqrt(1 - self.betas[1] ** self.t)
        self.move(self.normalize(grad.cpu().double(), eps))


@dataclass
class Apollo(AdamParts):
    """APOLLO: Adam runs on a projection of the gradient, only to find how to scale the gradient."""

    proj_type: str = "std"
    scale_type: str = "channel"
    scale: float = 1.0
    scale_front: bool = False
    disable_nl: bool = False
    proj: str = "random"
    stacked: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.last_norm = torch.zeros((), dtype=torch.float64)  # zero until there is one

    def step(self, grad: Tensor, projection: Tensor) -> None:
        self.t += 1
        grad = as_matrices(grad.cpu().double(), self.stacked)
        projection = projection.cpu().double()

        # A channel is a row when P is on the right, and a column when it is on the left.
        if side(grad.shape[1], grad.shape[2], self.proj_type) == "right":
            projected, channel = grad @ projection, -1
        else:
            projected, channel = projection.mT @ grad, -2
        normalized = self.normalize(projected, self.eps)

        over = channel if self.scale_type == "channel" else (-2, -1)
        update = grad * norm(normalized, over) / (norm(projected, over) + TINY)

        if self.scale_front:
            update = update * math.sqrt(self.scale)
        if not self.disable_nl:
            update = self.limit_growth(update, self.floor(grad, projected))
        if not self.scale_front:
            update = update * math.sqrt(self.scale)

        self.move(update)
        self.decay()

    def floor(self, grad: Tensor, projected: Tensor) -> Tensor:
        """The least norm that the limiter goes by: under half of what pure noise gives."""
        beta1, beta2 = self.betas
        floor = 0.1 * math.sqrt(projected[0].numel() * (self.scale if self.scale_front else 1))
        if self.correct_bias:
            floor *= (1 - beta1**self.t) / math.sqrt(1 - beta2**self.t)
        most_gain = math.sqrt(grad.numel() / projected.numel()) if self.proj == "svd" else 1
        return floor * (norm(grad) / (norm(projected) + TINY)).clamp(1, most_gain)

    def limit_growth(self, update: Tensor, floor: Tensor) -> Tensor:
        """The norm-growth limiter, for each matrix. An all-zero update is not remembered."""
        growth = norm(update) / (self.last_norm.maximum(floor) + TINY)
        limit = torch.where(self.last_norm > 0, growth.clamp(min=MAX_GROWTH) / MAX_GROWTH, 1.0)
        update = update / limit
        self.last_norm = torch.where(norm(update) > 0, norm(update), self.last_norm)
        return update


@dataclass
class SCSAdamW:
    """AdamW whose momentum is the shortest vector between the last one and the gradient."""

    weight: Tensor
    lr: float = 1e-3
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 1e-2
    max_lambda: float = 0.9

    def __post_init__(self) -> None:
        self.weight = self.weight.detach().to("cpu", torch.float64, copy=True)
        self.exp_avg = self.exp_avg_sq = torch.zeros_like(self.weight)
        self.lambdas: list[float] = []

    def step(self, grad: Tensor) -> None:
        grad = grad.to("cpu", torch.float64)
        distance = (self.exp_avg - grad).square().sum()
        share = 0.0
        if self.lambdas and distance > 0:
            shortest = (grad.square().sum() - (self.exp_avg * grad).sum()) / distance
            share = shortest.clamp(0, self.max_lambda).item()
        self.lambdas.append(share)
        self.exp_avg = share * self.exp_avg + (1 - share) * grad
        self.exp_avg_sq = self.beta2 * self.exp_avg_sq + (1 - self.beta2) * grad**2
        corrected = self.exp_avg_sq / (1 - self.beta2 ** len(self.lambdas))
        self.weight *= 1 - self.lr * self.weight_decay
        self.weight -= self.lr * self.exp_avg / (corrected.sqrt() + self.eps)
