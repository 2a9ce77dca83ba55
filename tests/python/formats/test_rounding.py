"""16-bit weights and state: rounding is unbiased, and depends on nothing but seed and position."""

import pytest
import torch
from torch import nn

from helpers import (
    SHAPES,
    assert_identical,
    build,
    every_dtype,
    every_method,
    make_params,
    noise,
    run,
    snapshot,
    weights,
)

every_16_bit_type = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"]
)


def drift(method, device, dtype, grad, start=1.5, steps=40, **options):
    """How weights of one value move under a constant gradient."""
    p = nn.Parameter(torch.full(grad.shape, start, dtype=dtype, device=device))
    p.grad = grad.to(p)
    opt = build(method, [p], **{"lr": 1e-4, "weight_decay": 0.0, "state_bits": 32, **options})
    for _ in range(steps):
        opt.step()
    return p.detach().double() - start


@every_16_bit_type
@pytest.mark.parametrize("start", [1.5, -1.5, 1.0], ids=["positive", "negative", "power-of-two"])
@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_updates_far_below_one_unit_count_in_expectation(device, dtype, start, sign):
    moved = drift("adamw", device, dtype, torch.full((100_000,), sign), start)
    assert moved.mean().item() == pytest.approx(-sign * 40 * 1e-4, rel=0.02)


def test_updates_to_subnormal_fp16_weights_count_in_expectation(device):
    moved = drift("adamw", device, torch.float16, torch.ones(100_000), start=0.0, lr=1e-8)
    assert moved.mean().item() == pytest.approx(-40 * 1e-8, rel=0.02)


@every_method
@every_16_bit_type
def test_every_method_rounds_its_updates_without_bias(device, method, dtype):
    grad = noise((1024, 128), 0).to(dtype)
    exact = drift(method, device, torch.float32, grad, steps=20, lr=2e-4)
    rounded = drift(method, device, dtype, grad, steps=20, lr=2e-4)
    assert ((rounded * exact).sum() / exact.square().sum()).item() == pytest.approx(1, abs=0.08)


@every_method
@every_16_bit_type
def test_nearest_rounding_loses_small_updates(device, method, dtype):
    grad = noise((128, 64), 0)
    assert not drift(method, device, dtype, grad, lr=1e-5, stochastic_rounding=False).any()


def test_rounding_is_independent_between_neighbours_steps_and_seeds(device):
    def rounded_away(steps, seed):
        unit = 2.0**-7  # of bf16 at 1.5; each step is half of it
        options = {"steps": steps, "lr": unit / 2, "seed": seed}
        return -drift("adamw", device, torch.bfloat16, torch.ones(50_000), **options) / unit

    first = rounded_away(1, seed=0)
    assert first.unique().tolist() == [0, 1]
    others = [rounded_away(2, seed=0) - first, rounded_away(1, seed=1)]
    others += [first.roll(lag) for lag in (1, 2, 8, 16, 256)]
    for other in others:
        assert torch.corrcoef(torch.stack([first, other]))[0, 1].abs() < 0.03


@pytest.mark.parametrize("method", ["adamw", "sketch"])
def test_16_bit_second_moment_decays(device, method):
    (p,) = make_params([(1024, 8)], device)
    opt = run(build(method, [p], state_bits=16), 1)
    start = opt.state[p]["exp_avg_sq"].double()
    p.grad.zero_()
    for _ in range(500):
        opt.step()
    ratio = opt.state[p]["exp_avg_sq"].double() / start
    assert ratio.nanmean().item() == pytest.approx(0.999**500, rel=0.02)


@pytest.mark.parametrize("method", ["adamw", "random"])
@pytest.mark.parametrize(
    ("dtype", "state_bits", "expected"),
    [
        (torch.float32, None, torch.float32),
        (torch.bfloat16, None, torch.bfloat16),
        (torch.float16, None, torch.bfloat16),
        (torch.float32, 16, torch.bfloat16),
        (torch.bfloat16, 32, torch.float32),
    ],
    ids=str,
)
def test_state_type_follows_state_bits_or_else_the_weights(method, dtype, state_bits, expected):
    (p,) = make_params([(1100, 9)], dtype=dtype)
    state = run(build(method, [p], state_bits=state_bits), 1).state[p]
    assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == expected


@every_method
def test_steps_neither_use_nor_advance_torchs_generator(device, method):
    def trained(torch_seed):
        torch.manual_seed(torch_seed)
        before = torch.get_rng_state()
        opt = run(build(method, make_params(SHAPES, device, torch.bfloat16)), 4)
        assert torch.equal(torch.get_rng_state(), before)
        return weights(opt)

    assert_identical(trained(1), trained(2))


@every_dtype
@pytest.mark.parametrize("method", ["adamw", "mini", "sketch"])
def test_thread_count_does_not_change_the_bits(method, dtype):
    def trained(threads):
        torch.set_num_threads(threads)
        shapes = [(1031, 517), (517, 1031), (200_003,)]  # large enough to be split
        return snapshot(run(build(method, make_params(shapes, dtype=dtype)), 4))

    assert_identical(trained(2), trained(1))
