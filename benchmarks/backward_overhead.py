"""The host's time for stepping many small tensors in backward, with clipping.

    python benchmarks/backward_overhead.py

It is the time of a backward pass that steps, less that of one which does not. The tensors are so
small that their arithmetic hardly counts.
"""

import argparse
import statistics
import time

import torch

import slimstep

METHODS = {"slim": slimstep.Slim, "apollo-mini": slimstep.APOLLOMini, "adamw": slimstep.AdamW}


def matrices(count: int) -> torch.nn.ModuleList:
    return torch.nn.ModuleList(torch.nn.Linear(16, 16, bias=False) for _ in range(count))


def backward_seconds(model: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> float:
    loss = torch.stack(list(model.parameters())).square().sum()
    start = time.perf_counter()
    loss.backward()
    if optimizer is not None:
        optimizer.step()
    seconds = time.perf_counter() - start
    model.zero_grad()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tensors", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=50)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name, method in METHODS.items():
        plain, after, during = (matrices(arguments.tensors) for _ in range(3))
        runs = [
            (plain, None),
            (after, method(after, lr=1e-3, max_grad_norm=1.0)),
            (during, in_backward := method(during, lr=1e-3, max_grad_norm=1.0)),
        ]
        in_backward.step_in_backward()
        rounds = [[backward_seconds(*run) for run in runs] for _ in range(arguments.repeats)]
        base, in_step, in_hooks = (1e3 * statistics.median(it) for it in zip(*rounds, strict=True))
        print(f"{name:12} step() {in_step - base:5.2f} ms, in backward {in_hooks - base:5.2f} ms")


if __name__ == "__main__":
    main()
