"""Stepping in backward under `torch.compile`."""

import pytest
import torch
from torch import nn

from helpers import METHODS, assert_identical, change_error, noise, weights

LAYER_BYTES = 2 * 24 * 24 * 4


def make_layers():
    torch.manual_seed(0)
    pairs = ([nn.Linear(24, 24, bias=False) for _ in range(2)] for _ in range(4))
    return nn.Sequential(*(nn.Sequential(up, nn.Tanh(), down) for up, down in pairs))


def compiled(module):
    return torch.compile(module, backend="aot_eager")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_compiling_the_whole_model_raises_before_any_update():
    model = make_layers()
    opt = METHODS["slim"](model)
    opt.step_in_backward()
    before = weights(opt)
    with pytest.raises(RuntimeError, match=r"100% of the weights.*layer\.compile\(\)"):
        compiled(model)(noise((16, 24), 0)).sum().backward()
    assert_identical(weights(opt), before)


@pytest.mark.parametrize("method", ["slim", "galore"])
@pytest.mark.parametrize("holds", [True, False])
def test_compiling_each_layer_keeps_the_weights_and_the_saving(method, holds):
    model, eager = make_layers(), make_layers()
    opts = [METHODS[method](it, lr=1e-2) for it in (model, eager)]
    start, seen = weights(opts[0]), []
    for opt in opts:
        opt.step_in_backward(1 if holds else 2, hold_gradients=holds)
    model[0][0].weight.register_hook(lambda _: seen.append(model[3][0].weight.grad))
    layers = nn.Sequential(*map(compiled, model))
    for batch in range(8):
        for it in (layers, eager):
            it(noise((16, 24), batch)).square().mean().backward()
    assert seen == [None] * 8
    for ours, theirs, first in zip(*map(weights, opts), start, strict=True):
        assert change_error(ours, theirs, first) < 1e-3


def test_the_report_counts_what_a_compiled_part_returns_at_once():
    model = make_layers()
    opt = METHODS["slim"](model)
    opt.step_in_backward()
    model[2:](compiled(model[:2])(noise((16, 24), 0))).sum().backward()
    assert opt.memory_report().gradient_bytes == 2 * LAYER_BYTES


def test_a_compiled_layer_may_be_the_only_one_that_trains():
    model = nn.Sequential(*(nn.Sequential(*make_layers()[:2]) for _ in range(3)))
    model[:2].requires_grad_(False)
    opt = METHODS["slim"](model)
    opt.step_in_backward()
    nn.Sequential(*map(compiled, model))(noise((16, 24), 0)).sum().backward()
    assert len(opt.state) == 4
