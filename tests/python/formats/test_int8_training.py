"""Optimizers on int8 weights."""

import copy

import pytest
import torch
from torch import nn

import slimstep
from helpers import (
    METHODS,
    PROJECTED,
    assert_identical,
    change_error,
    every_dtype,
    every_method,
    int8_layer,
    noise,
    run,
    saved_and_loaded,
    set_grads,
)

pytestmark = pytest.mark.usefixtures("late_flags")
SHAPES = [(24, 512), (300, 40), (17, 555)]


def stored(layer):
    return layer.weight.codes.clone(), layer.weight.ranges.clone()


def level(layer):
    return layer.weight.ranges[..., 0].mean().item()


@every_method
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"rank": None}], ids=["projected", "whole"])
@pytest.mark.filterwarnings("ignore:.*projects nothing")
def test_a_step_is_the_float_step_rounded_to_a_neighbouring_level(device, method, shape, options):
    layer = int8_layer(shape, device)
    twin = slimstep.dequantize_weights(copy.deepcopy(layer))
    options = options if method in PROJECTED else {}
    opts = [
        METHODS[method]([{"params": [("w", it.weight)], **options}], lr=1e-2, weight_decay=0.5)
        for it in (layer, twin)
    ]
    for step in range(4):
        with torch.no_grad():
            twin.weight.copy_(layer.weight)
        for opt in opts:
            run(opt, step + 1, step)
        error = (layer.weight - twin.weight).detach()
        spacing = layer.weight.ranges[..., 0].repeat_interleave(256, 1)[:, : shape[1]]
        # 8-bit state is cut into other blocks beside int8 weights, so it errs differently.
        slack = 2e-3 if method.endswith("8") else 1e-6
        assert (error.abs() <= spacing + slack).all()
        assert error.mean().abs() < 0.03 * level(layer)


def test_adafactor_scales_its_step_by_the_int8_weights_size(device):
    layer = int8_layer((40, 300), device)
    twin = slimstep.dequantize_weights(copy.deepcopy(layer))
    start = twin.weight.detach().clone()
    for it in (layer, twin):
        run(slimstep.GaLoreAdafactor(it, lr=5.0, relative_step=False, rank=8), 1)
    assert change_error(layer.weight.detach().decoded(), twin.weight, start) < 0.02


@pytest.mark.parametrize("int8", [True, False], ids=["int8", "bf16"])
def test_a_hundredth_of_a_level_counts_on_average(device, int8):
    layer = int8_layer((32, 300), device, torch.bfloat16)
    quantum = level(layer)
    if not int8:
        nn.init.constant_(slimstep.dequantize_weights(layer).weight, 1.5)
        quantum = 2**-7
    values = lambda: layer.weight.to(torch.float32) + 0  # noqa: E731
    start, signs = values(), noise((32, 300), 0).sign().to(device)
    opt = slimstep.AdamW(layer, lr=quantum / 100, weight_decay=0, state_bits=32)
    layer.weight.grad = signs.bfloat16()
    for _ in range(500):
        opt.step()
    assert ((start - values()) * signs).mean().item() == pytest.approx(5 * quantum, rel=0.02)


@every_method
@pytest.mark.parametrize("zero", ["lr", "gradient"])
def test_a_zero_update_leaves_every_bit(device, method, zero):
    layer = int8_layer((17, 555), device)
    run(METHODS[method](layer, lr=1e-2), 3)
    before = stored(layer)
    opt = METHODS[method](layer, lr=0.0 if zero == "lr" else 1e-2, weight_decay=0)
    for step in range(20):
        set_grads(opt, step)
        if zero == "gradient":
            layer.weight.grad.zero_()
        opt.step()
    assert_identical(stored(layer), before)


@every_method
@every_dtype
def test_resumes_with_the_same_bits_on_another_thread_count(device, method, dtype):
    layer, other = (int8_layer((130, 300), device, dtype) for _ in range(2))
    opt = run(METHODS[method](layer, lr=1e-2), 2)
    saved = saved_and_loaded({"model": layer.state_dict(), "optimizer": opt.state_dict()})
    torch.set_num_threads(2)
    run(opt, 5, 2)
    fresh = METHODS[method](other, lr=1e-2)
    other.load_state_dict(saved["model"])
    fresh.load_state_dict(saved["optimizer"])
    torch.set_num_threads(1 if method in ("adamw", "adamw8", "mini", "sketch") else 2)
    run(fresh, 5, 2)
    assert_identical(stored(other), stored(layer))


@pytest.mark.parametrize("convert", [slimstep.quantize_weights, slimstep.dequantize_weights])
def test_an_optimizer_keeps_its_8_bit_state_when_the_weights_are_converted(convert):
    layer = int8_layer((17, 555))
    if convert is slimstep.quantize_weights:
        slimstep.dequantize_weights(layer)
    twin = copy.deepcopy(layer)
    opts = [run(slimstep.AdamW8bit(it, lr=1e-2), 5) for it in (layer, twin)]
    convert(layer)
    moves = []
    for it, opt in zip((layer, twin), opts, strict=True):
        before = it.weight + 0
        opt.param_groups[0]["lr"] = 1.0
        run(opt, 6, 5)
        moves.append(it.weight - before)
    assert change_error(*moves, torch.zeros(17, 555)) < 0.05


@every_method
@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_a_nan_never_reaches_the_weights(device, method):
    layer = int8_layer((17, 555), device)
    opt = run(METHODS[method](layer, lr=1e-2), 2)
    layer.weight.grad[3, 4] = torch.nan
    opt.step()
    assert layer.weight.isfinite().all() and opt.skipped_updates == 1


def test_a_graph_from_before_the_step_is_refused():
    layer = int8_layer((8, 40))
    loss = layer(noise((3, 40), 0).requires_grad_()).sum()
    run(slimstep.AdamW(layer), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_presets_set_their_formats_and_yield_to_arguments():
    layer = int8_layer((8, 40))
    assert slimstep.QAPOLLOAdamW(layer).defaults["state_bits"] == 8
    defaults = slimstep.QGaLoreAdamW8bit(layer).defaults
    assert [defaults[key] for key in ("state_bits", "basis_bits", "lazy_renewal")] == [8, 4, True]
    assert slimstep.QGaLoreAdamW8bit(layer, basis_bits=16).defaults["basis_bits"] == 16


@pytest.mark.parametrize("keywords", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("foreign", [torch.optim.AdamW, torch.optim.SGD])
def test_torchs_optimizers_raise(foreign, keywords):
    layer = int8_layer((8, 40))
    before = stored(layer)
    with pytest.raises(RuntimeError, match="slimstep's optimizers"):
        run(foreign(layer.parameters(), lr=0.1, **keywords), 1)
    assert_identical(stored(layer), before)


@pytest.mark.parametrize(
    "write",
    [
        lambda p: p.data.view(-1).add_(1),
        lambda p: p.data[0].zero_(),
        lambda p: torch.add(p.data, 1, out=p.data),
        lambda p: p.data_ptr(),
        lambda p: setattr(p, "data", p.data - 1),
    ],
)
def test_other_ways_to_write_raise(write):
    with pytest.raises(RuntimeError, match="int8"):
        write(int8_layer((8, 40)).weight)


def test_an_optimizer_that_copies_its_result_in_still_learns():
    layer = int8_layer((32, 300))
    start, small = layer.weight + 0, level(layer) / 20
    layer.weight.grad = noise((32, 300), 0).sign()
    for _ in range(40):
        layer.weight.data.copy_(layer.weight.data - small * layer.weight.grad)
    moved = ((start - layer.weight) * layer.weight.grad).mean().item()
    assert moved == pytest.approx(40 * small, rel=0.05)


@pytest.mark.filterwarnings("error", "ignore:.*non-finite")
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    "convert",
    [nn.Module.cpu, nn.Module.bfloat16, slimstep.dequantize_weights],
    ids=lambda it: it.__name__,
)
def test_a_model_converts_right_after_a_step_and_its_optimizer_follows(
    device, convert, in_backward
):
    layer = int8_layer((8, 300), device)
    weight, opt = layer.weight, slimstep.QAPOLLOAdamW(layer, rank=2)
    if in_backward:
        opt.step_in_backward()

    def step(size):
        (size * layer(torch.ones(300, device=weight.device, dtype=weight.dtype)).sum()).backward()
        opt.step()
        opt.zero_grad()

    step(torch.nan)
    convert(layer)
    assert layer.weight is weight
    before = weight.float() + 0
    step(1.0)
    assert not weight.float().equal(before)
    assert opt.skipped_updates == 1


def test_adafactors_8bit_momentum_beside_int8_weights_is_that_beside_floats(device):
    def momentum(layer):
        opt = run(METHODS["adafactor"](layer, lr=1e-2, state_bits=8, min_8bit_size=0), 3)
        return [opt.state[layer.weight][key] for key in ("exp_avg", "moment_scales")]

    floats = slimstep.dequantize_weights(int8_layer((17, 300), device))
    assert_identical(momentum(int8_layer((17, 300), device)), momentum(floats))
