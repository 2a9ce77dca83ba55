"""Slim's rule for one matrix. The numbered steps are those of docs/slim.md."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

CAPS = {"matrices": 1.0, "experts": 1.0, "embeddings": math.inf, None: 2.0}


@dataclass
class Slim:
    weight: Tensor
    lr: float = 1e-3
    beta2: float = 0.99
    weight_decay: float = 0.0
    role: str | None = None

    def __post_init__(self) -> None:
        self.weight = self.weight.detach().to("cpu", torch.float64, copy=True)
        self.start_afresh(torch.zeros((), dtype=torch.float64))

    def start_afresh(self, columns: Tensor) -> None:
        self.row_averages = torch.zeros(len(self.weight), dtype=torch.float64)
        self.column_averages = columns
        self.t = self.surprises = 0

    def step(self, grad: Tensor) -> None:
        grad = grad.to("cpu", torch.float64).reshape(len(self.weight), -1)
        is_usable = grad.square().sum(1) <= 1e36
        grad = grad.where(is_usable[:, None], 0)
        columns, beta = grad.square().mean(0), self.beta2
        is_zero = bool(columns.mean() < 1e-36)
        if not self.column_averages.any() and not is_zero:
            self.start_afresh(columns)
        level = self.column_averages.mean()

        # 1 to 4
        scaled = grad / (self.column_averages / level + 1e-4).sqrt() if level > 0 else grad
        rows = scaled.square().mean(1)
        weight = 1 - beta ** (self.t + 1)
        second = (beta * self.row_averages + (1 - beta) * rows) / weight
        second = second.maximum(rows / CAPS[self.role] ** 2)
        matrix = self.weight.reshape(grad.shape)
        stepped = matrix * (1 - self.lr * self.weight_decay)
        stepped -= self.lr * scaled / (second.sqrt()[:, None] + 1e-12)
        self.weight = stepped.where(is_usable[:, None], matrix).reshape(self.weight.shape)
        if is_zero:
            return

        # 6
        growth = float(columns.mean() / level)
        self.surprises = 0 if 1e-4 <= growth <= 1e4 else self.surprises + 1
        if self.surprises == 10:
            self.start_afresh(columns)
            return

        # 5
        share, row_share = (min(1, float(100 * level / it.mean())) for it in (columns, rows))
        self.t += 1
        averages = beta * self.row_averages + (1 - beta) * row_share * rows
        self.row_averages = averages.where(is_usable, self.row_averages)
        self.column_averages = self.column_averages.lerp(share * columns, (1 - beta) / weight)
