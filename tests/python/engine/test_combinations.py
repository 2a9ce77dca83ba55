"""Each cell of "What combines with what" in docs/backward.md.

The row of FSDP2 is in distributed/ranks/in_backward.py and sharding.py, and that of Trainer in
optim/test_hf.py. Every optimizer runs in each mode in test_backward.py, test_no_held_gradients.py,
formats/test_int8_training.py and tests/cpp/csrc.
"""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import slimstep
from helpers import METHODS, noise

ELSEWHERE = ("every optimizer", "FSDP2", "transformers")


def cells():
    text = (Path(__file__).parents[3] / "docs/backward.md").read_text()
    table = re.search(r"## What combines with what\n\n(.*?)\n\n", text, re.DOTALL)[1]
    header, _, *rows = ([it.strip() for it in row.split("|")[1:-1]] for row in table.splitlines())
    return [
        (row[0], mode, verdict.startswith("yes"))
        for row in rows
        for mode, verdict in zip(header[1:], row[1:], strict=True)
        if verdict and not row[0].startswith(ELSEWHERE)
    ]


def compiled(module):
    return torch.compile(module, backend="aot_eager")


def forward_with(feature, model):
    def checkpointed(x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    return {
        "activation checkpointing": lambda: checkpointed,
        "bf16 autocast": lambda: torch.autocast("cpu", torch.bfloat16)(model.forward),
        "`torch.compile` of each layer": lambda: nn.Sequential(*map(compiled, model)),
        "`torch.compile(model)`": lambda: compiled(model),
        "DDP": lambda: nn.parallel.DistributedDataParallel(model),
        **dict.fromkeys(
            ["accumulation", "clipping", "`GradScaler`", "int8 weights"], lambda: model
        ),
    }[feature]()


def loss_over_first(method, feature, mode):
    layers = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4))
    model = nn.Sequential(*layers)
    if "int8 weights" in (feature, mode):
        slimstep.quantize_weights(model)
    opt = METHODS[method](model, lr=2e-2, max_grad_norm=0.01 if feature == "clipping" else None)
    passes = 2 if feature == "accumulation" or mode == "`hold_gradients=False`" else 1
    if mode not in ("`step()`", "int8 weights"):
        opt.step_in_backward(passes, hold_gradients=mode == "in backward")
    forward, start = forward_with(feature, model), model[0][0].weight + 0
    scaler = torch.amp.GradScaler("cpu", enabled=feature == "`GradScaler`")
    losses = []
    for _ in range(8):
        for _ in range(passes):
            losses.append((forward(noise((8, 16), 0)).float() - 0.5).square().mean())
            scaler.scale(losses[-1]).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    assert (model[0][0].weight - start).abs().mean() > 5e-3
    return (losses[-1] / losses[0]).item()


@pytest.mark.parametrize("method", ["slim", "galore"])
@pytest.mark.parametrize(("feature", "mode", "works"), cells())
def test_a_combination_trains_or_raises_as_the_table_says(request, method, feature, mode, works):
    torch.compiler.reset()
    if feature == "DDP":
        request.getfixturevalue("one_rank")
    refusal = pytest.raises(RuntimeError, match="step_in_backward")
    with contextlib.nullcontext() if works else refusal:
        assert loss_over_first(method, feature, mode) < 0.7
