"""`AdaptiveSampler` on gradients of known signal and noise."""

import gc
import itertools
import math

import pytest
import torch

import slimstep
from helpers import make_params, noise, saved_and_loaded

SHAPES = [(60, 50), (1000,)]


def noisy(ratio):
    return lambda shape, seed: 1 + math.sqrt(ratio) * noise(shape, seed)


def take_steps(sampler, params, gradient, steps, fixed_count=None):
    counts = []
    for step in steps:
        counts.append(sampler.next_count())
        count = fixed_count or counts[-1]
        for index in range(count):
            seeds = itertools.count(1000 * step + 2 * index)
            loss = sum((p * gradient(p.shape, next(seeds)).to(p)).sum() for p in params)
            (loss / count).backward()
            sampler.observe()
        torch.nn.utils.clip_grad_norm_(params, 1e-3)
        for p in params:
            p.grad = None
    return counts


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("ratio", "theta"), [(0.5, 0.2), (7, 0.5), (100, 2)])
def test_the_estimate_and_the_count_are_within_15_percent(device, dtype, ratio, theta):
    params = make_params(SHAPES, device, dtype)
    sampler = slimstep.AdaptiveSampler(params, theta)
    counts = take_steps(sampler, params, noisy(ratio), range(15))
    assert sampler.critical_count == pytest.approx(ratio, rel=0.15)
    assert counts[-1] == pytest.approx(ratio / theta**2, rel=0.15)
    assert counts[0] == 2 and all(b <= 2 * a for a, b in itertools.pairwise(counts))


def test_the_estimate_goes_by_the_micro_batches_that_were_really_taken():
    params = make_params(SHAPES)
    sampler = slimstep.AdaptiveSampler(params, theta=0.5)
    take_steps(sampler, params, noisy(7), range(15), fixed_count=5)
    assert sampler.critical_count == pytest.approx(7, rel=0.15)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0.0, [20] * 4), (math.nan, [20] * 4), (math.inf, [20] * 4), (1.0, [20, 10, 5, 3])],
)
def test_zero_constant_and_non_finite_gradients(value, expected):
    params = make_params(SHAPES)
    sampler = slimstep.AdaptiveSampler(params, 0.5, min_micro_batches=3, max_micro_batches=20)
    sampler.load_state_dict(sampler.state_dict() | {"count": 20})
    counts = take_steps(sampler, params, lambda shape, _: torch.full(shape, value), range(4))
    assert counts == expected


def test_pure_noise_stops_at_the_upper_bound():
    params = make_params(SHAPES)
    sampler = slimstep.AdaptiveSampler(params, 0.5, max_micro_batches=11)
    assert take_steps(sampler, params, noise, range(5)) == [2, 4, 8, 11, 11]


def test_a_resumed_sampler_goes_on_alike():
    params, others = make_params(SHAPES), make_params(SHAPES)
    sampler, resumed = (slimstep.AdaptiveSampler(it, theta=0.5) for it in (params, others))
    take_steps(sampler, params, noisy(7), range(2))
    resumed.load_state_dict(saved_and_loaded(sampler.state_dict()))
    expected = take_steps(sampler, params, noisy(7), range(2, 6))
    assert take_steps(resumed, others, noisy(7), range(2, 6)) == expected
    assert resumed.state_dict() == sampler.state_dict()


def test_a_dropped_sampler_takes_its_hooks_and_leaves_the_users():
    (p,) = make_params([(3,)])
    p.register_hook(lambda gradient: 2 * gradient)
    slimstep.AdaptiveSampler([p], theta=1)
    gc.collect()
    p.sum().backward()
    assert len(p._backward_hooks) == 1 and p.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"theta": 0}, ValueError, "theta must be"),
        ({"theta": "1"}, TypeError, "theta must be"),
        ({"min_micro_batches": 1}, ValueError, "at least 2"),
        ({"max_micro_batches": 1}, ValueError, "max_micro_batches must be"),
        ({"params": []}, ValueError, "no parameters"),
        ({"params": [{"params": []}]}, TypeError, "iterable of tensors"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        slimstep.AdaptiveSampler(**{"params": make_params(), "theta": 1, **changes})


def test_misuse_and_bad_checkpoints_are_refused():
    (p,) = make_params([(3, 3)])
    sampler = slimstep.AdaptiveSampler([p], theta=1)
    before = sampler.state_dict()
    with pytest.raises(RuntimeError, match="must follow"):
        sampler.observe()
    for state, message in [
        ({}, "not a checkpoint"),
        (before | {"version": 2}, "upgrade slimstep"),
        (before | {"noise": math.nan}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            sampler.load_state_dict(state)
    assert sampler.state_dict() == before
    opt = slimstep.AdamW([p])
    opt.step_in_backward()
    p.sum().backward()
    with pytest.raises(RuntimeError, match="step_in_backward"):
        sampler.observe()
