"""A plain PyTorch loop that trains from scratch with APOLLO-Mini, saved and resumed half way."""

import argparse
import io

import torch
from torch import nn

import slimstep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=400)
steps = parser.parse_args().steps

torch.manual_seed(0)
teacher = nn.Linear(64, 8).requires_grad_(False)
model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 8))


def train(opt: torch.optim.Optimizer, count: int) -> None:
    for _ in range(count):
        x = torch.randn(128, 64)
        loss = nn.functional.mse_loss(model(x), teacher(x))
        loss.backward()
        opt.step()
        opt.zero_grad()
    print(f"loss {loss.item():.4f}")


opt = slimstep.APOLLOMini(model, lr=2e-3)
print(opt.memory_report())
train(opt, steps // 2)

file = io.BytesIO()
torch.save(opt.state_dict(), file)
file.seek(0)
opt = slimstep.APOLLOMini(model, lr=2e-3)
opt.load_state_dict(torch.load(file))
train(opt, steps // 2)
