"""`max_grad_norm` gives the weights of `clip_grad_norm_` and a step."""

import copy
import math

import pytest
import torch
from torch import nn

import slimstep
from helpers import (
    SHAPES,
    assert_identical,
    build,
    change_error,
    every_method,
    int8_layer,
    make_model,
    make_params,
    noise,
    params_of,
    run,
    saved_and_loaded,
    set_grads,
    snapshot,
    user_warnings,
    weights,
)
from slimstep.cli.check.comparison import exact

# The helpers' gradients have norms of about 45, 90 and 135 in turn.
LIMIT = 60.0


def assert_clips_as_torch(method, make, limit=LIMIT, tolerance=1e-5, **options):
    opt, pair = (
        build(method, make(), max_grad_norm=limit, **options),
        build(method, make(), **options),
    )
    start = weights(opt)
    for step in range(7):
        set_grads(opt, step), set_grads(pair, step)
        gradients = [p.grad.clone() for p in params_of(opt)]
        norm = nn.utils.clip_grad_norm_(params_of(pair), limit)
        opt.step(), pair.step()
        assert opt.grad_norm == pytest.approx(norm.item(), rel=1e-5)
        assert_identical([p.grad for p in params_of(opt)], gradients)
    for ours, theirs, first in zip(weights(opt), weights(pair), start, strict=True):
        assert change_error(ours, theirs, first) < tolerance, tuple(first.shape)
    return opt


@every_method
@pytest.mark.parametrize("limit", [LIMIT, 1e-4])
def test_gives_the_weights_of_clip_grad_norm(device, method, limit):
    # An SVD magnifies the rounding of its input.
    tolerance = 2e-4 if method in ("svd", "galore", "galore8", "adafactor") else 1e-5
    opt = assert_clips_as_torch(method, lambda: make_params(device=device), limit, tolerance)
    unclipped = run(build(method, make_params(device=device)), 7)
    start = make_params(device=device)[0]
    assert change_error(weights(opt)[0], weights(unclipped)[0], start) > 1e-2


@pytest.mark.parametrize("method", ["slim", "mini", "sketch"])
def test_stacks_long_tensors_and_other_layouts(device, method):
    def make():
        params = make_params([(3, 20, 9), (130, 127), (31, 40), (4096,)], device)
        params[2].data = params[2].data.t().contiguous().t()
        return params

    assert_clips_as_torch(method, make, stacked=True)


@pytest.mark.parametrize("method", ["slim", "mini", "adamw8"])
def test_narrow_weights_are_clipped_by_their_gradients_exact_norm(device, method):
    def make():
        layer = int8_layer((20, 300), device, torch.bfloat16)
        return [layer.weight, *make_params(SHAPES, device, torch.bfloat16)]

    def values(opt):
        return torch.cat([exact(p).flatten() for p in params_of(opt)])

    opt, scaled, unclipped = (run(build(method, make()), 1) for _ in range(3))
    start = values(opt)
    for each in (opt, scaled, unclipped):
        set_grads(each, 1)
    norm = torch.cat([p.grad.flatten() for p in params_of(opt)]).double().norm().item()
    opt.max_grad_norm = norm / 8
    for p in params_of(scaled):
        p.grad /= 8  # A power of two, which bf16 takes without rounding.
    opt.step(), scaled.step(), unclipped.step()
    assert opt.grad_norm == pytest.approx(norm, rel=1e-6)
    near, far = (change_error(values(opt), values(it), start) for it in (scaled, unclipped))
    assert 10 * near < far


@every_method
@pytest.mark.parametrize("limit", [1e3, math.inf])
def test_a_limit_that_is_not_reached_changes_no_bit(device, method, limit):
    opt = run(build(method, make_params(device=device), max_grad_norm=limit), 5)
    assert_identical(snapshot(opt), snapshot(run(build(method, make_params(device=device)), 5)))
    assert 80 < opt.grad_norm < 100


@every_method
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e30])
def test_a_norm_that_is_not_finite_skips_the_whole_step(device, method, poison):
    opt = run(build(method, make_params(device=device), max_grad_norm=1.0, weight_decay=0.5), 2)
    before = weights(opt)
    set_grads(opt, 2)
    params_of(opt)[1].grad[0, 0] = poison
    with user_warnings() as messages:
        opt.step()
        assert opt.skipped_updates == len(SHAPES)
    assert "or another that counts in max_grad_norm" in messages[0]
    assert not math.isfinite(opt.grad_norm)
    assert_identical(weights(opt), before)
    for p, was in zip(weights(run(opt, 5, 3)), before, strict=True):
        assert p.isfinite().all() and not torch.equal(p, was)


@every_method
def test_a_huge_gradient_is_clipped_like_a_small_one(device, method):
    def weights_after(size):
        opt = run(build(method, make_params(device=device), max_grad_norm=1.0), 1)
        set_grads(opt, 1)
        for p in params_of(opt):
            p.grad *= size
        opt.step()
        return torch.cat([p.flatten() for p in weights(run(opt, 3, 2))])

    torch.testing.assert_close(weights_after(2.0**50), weights_after(1), rtol=0, atol=1e-6)


@pytest.mark.parametrize("method", ["slim", "mini", "galore"])
def test_in_backward_it_is_the_approximate_limit(device, method):
    def trained(start_mode, **options):
        model = make_model(device)
        opt = build(method, model.parameters(), **options)
        start_mode(opt)
        for step in range(4):
            (1 + step * model(noise((8, 24), step).to(device)).square().sum()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            opt.step()
        return weights(opt)

    by_option = trained(lambda opt: opt.step_in_backward(), max_grad_norm=0.5)
    assert_identical(by_option, trained(lambda it: it.step_in_backward(approx_max_grad_norm=0.5)))
    unclipped = trained(lambda opt: opt.step_in_backward(1, math.inf), max_grad_norm=0.5)
    assert not torch.equal(by_option[0], unclipped[0])


def test_it_belongs_to_the_program_and_not_to_the_checkpoint():
    for saved, own in ((1.0, None), (None, 2.0)):
        state = saved_and_loaded(
            run(build("slim", make_params(), max_grad_norm=saved), 1).state_dict()
        )
        assert "max_grad_norm" not in state["param_groups"][0]
        opt = build("slim", make_params(), max_grad_norm=own)
        opt.load_state_dict(state)
        assert copy.deepcopy(opt).max_grad_norm == own
        assert (run(opt, 2, 1).grad_norm is None) == (own is None)


def test_a_limit_in_the_groups_shows_and_yields_to_the_optimizers_own():
    opt = slimstep.Slim(slimstep.param_groups(make_model(), max_grad_norm=1.0))
    assert opt.max_grad_norm == 1
    opt.max_grad_norm = None
    assert run(opt, 1).grad_norm is None

    own, twin = (build("slim", make_params(), max_grad_norm=LIMIT) for _ in range(2))
    own.param_groups[0]["max_grad_norm"] = 1.0  # As ZeroRedundancyOptimizer loads a checkpoint's.
    assert_identical(weights(run(own, 3)), weights(run(twin, 3)))


def test_groups_that_disagree_are_refused_before_anything_changes():
    first, second = make_params([(8, 8), (8, 8)])
    opt = build("adamw", [first], max_grad_norm=1.0)
    with pytest.raises(ValueError, match="must be the same in all groups"):
        opt.add_param_group({"params": [second], "max_grad_norm": 2.0})
    opt.max_grad_norm = None
    opt.add_param_group({"params": [second], "max_grad_norm": 2.0})
    before = snapshot(opt)
    with pytest.raises(ValueError, match="must be the same in all groups"):
        run(opt, 1)
    assert_identical(snapshot(opt), before)


@pytest.mark.parametrize("limit", [0, -1, math.nan, "1", True])
def test_a_limit_must_be_a_number_above_zero(limit):
    with pytest.raises((ValueError, TypeError), match="max_grad_norm must be None or a number"):
        build("adamw", make_params(), max_grad_norm=limit)
    with pytest.raises((ValueError, TypeError), match="max_grad_norm must be None or a number"):
        build("adamw", make_params()).max_grad_norm = limit


def test_a_step_without_gradients_has_a_norm_of_zero():
    opt = build("mini", make_params(), max_grad_norm=1.0)
    opt.step()
    assert opt.grad_norm == 0
