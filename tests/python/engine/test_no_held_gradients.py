"""`hold_gradients=False`: a step in each micro-batch, or a sum of GaLore's projections."""

import math

import pytest
import torch
from torch import nn

import slimstep
from helpers import (
    METHODS,
    assert_identical,
    change_error,
    every_method,
    make_model,
    noise,
    saved_and_loaded,
    weights,
)

SUMMING = ["galore", "galore8", "adafactor"]


def loss_of(model, batch):
    return model(noise((16, 24), batch).to(model[0].weight)).square().mean()


def without_bias(model):
    for layer in model[::2]:
        layer.bias = None
    return model


def holding_nothing(method, model, passes=4, max_norm=None, **options):
    opt = METHODS[method](model, **{"lr": 1e-2, "weight_decay": 0.1} | options)
    opt.step_in_backward(passes, max_norm, hold_gradients=False)
    return opt


def assert_same_changes(opt, expected, start):
    for ours, theirs, first in zip(weights(opt), weights(expected), start, strict=True):
        assert change_error(ours, theirs, first) < 1e-3


@every_method
def test_no_gradient_outlasts_its_pass(device, method):
    model = make_model(device)
    opt = holding_nothing(method, model)
    start = weights(opt)
    for batch in range(20):
        loss_of(model, batch).backward()
        if batch % 4 == 3:
            opt.step()
        assert all(p.grad is None for p in model.parameters())
    assert not any(now.equal(first) for now, first in zip(weights(opt), start, strict=True))


@pytest.mark.parametrize("method", [name for name in METHODS if name not in SUMMING])
def test_each_pass_is_a_step_by_the_square_root_rule(device, method):
    model, ordinary = make_model(device), make_model(device)
    opt = holding_nothing(method, model)
    start = weights(opt)
    # The decay of a pass is a quarter of lr·weight_decay, and the gap counts windows.
    split = {"lr": 1e-2 / 2, "weight_decay": 0.1 / 2}
    if method == "slim":
        split["beta2"] = 0.99**0.25
    elif "update_proj_gap" in opt.defaults:
        split["update_proj_gap"] = 3 * 4
    expected = METHODS[method](ordinary, **split)
    for batch in range(28):
        loss_of(model, batch).backward()
        loss_of(ordinary, batch).backward()
        expected.step()
        expected.zero_grad()
    assert_same_changes(opt, expected, start)
    assert opt.param_groups[0]["lr"] == 1e-2


@pytest.mark.parametrize("method", SUMMING)
def test_galore_sums_exactly_and_takes_its_basis_from_the_first_pass(device, method):
    model, ordinary = without_bias(make_model(device)), without_bias(make_model(device))
    opt = holding_nothing(method, model, 3)
    start = weights(opt)
    expected = METHODS[method](ordinary, lr=1e-2, weight_decay=0.1)
    for window in range(7):
        # A renewing window repeats its batch, so that its first pass has the sum's subspace.
        for batch in [window] * 3 if window % 3 == 0 else range(10 * window, 10 * window + 3):
            loss_of(model, batch).backward()
            loss_of(ordinary, batch).backward()
        expected.step()
        expected.zero_grad()
    assert_same_changes(opt, expected, start)
    assert opt.state[model[0].weight]["step"] == 7


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_resumes_with_the_same_bits(device, method, dtype):
    model, other = make_model(device, dtype), make_model(device, dtype)
    opt, fresh = (holding_nothing(method, it, 2, max_norm=0.1) for it in (model, other))
    for batch in range(4):
        loss_of(model, batch).backward()
    other.load_state_dict(model.state_dict())
    fresh.load_state_dict(saved_and_loaded(opt.state_dict()))
    for batch in range(4, 12):
        loss_of(model, batch).backward()
        loss_of(other, batch).backward()
    assert_identical(weights(fresh), weights(opt))


def test_the_norm_is_the_root_of_the_sum_of_the_passes_squares():
    p = nn.Parameter(torch.zeros(1))
    opt = slimstep.AdamW([p])
    opt.step_in_backward(2, hold_gradients=False)
    for size in (3, 4):
        (p * size).sum().backward()
    assert opt.grad_norm == pytest.approx(5)


def test_step_ends_a_short_window_and_zero_grad_drops_galores_sums():
    model = without_bias(make_model())
    opt = holding_nothing("galore", model)
    for end, steps in ((opt.step, 1), (opt.zero_grad, 1), (opt.step, 2)):
        loss_of(model, steps).backward()
        end()
        opt.step()
        assert opt.state[model[0].weight]["step"] == steps


@pytest.mark.parametrize("method", ["slim", "mini", "galore"])
@pytest.mark.parametrize("bad_window", [0, 1], ids=["renewing", "later"])
def test_a_nan_reaches_no_weight_and_training_goes_on(method, bad_window):
    model = make_model()
    opt = holding_nothing(method, model, 2, max_norm=1.0)
    with pytest.warns(UserWarning, match="non-finite"):
        for batch in range(4):
            (loss_of(model, batch) * (math.nan if batch == 2 * bad_window else 1)).backward()
    before = weights(opt)
    for batch in range(2):
        loss_of(model, batch).backward()
    for now, then in zip(weights(opt), before, strict=True):
        assert now.isfinite().all() and not now.equal(then)
    assert opt.skipped_updates > 0


def test_report_counts_one_gradient_and_galores_sums():
    def held(method):
        model = nn.Sequential(*(nn.Linear(50, 50, bias=False) for _ in range(4)))
        report = holding_nothing(method, model).memory_report()
        return report.gradient_bytes, report.renewal_gradient_bytes

    one = 50 * 50 * 4
    assert held("slim") == held("mini") == (one, one)
    assert held("galore") == (one + 4 * 50 * 4 * 4,) * 2


def test_the_flag_must_be_a_bool():
    with pytest.raises(TypeError, match="hold_gradients"):
        slimstep.Slim(make_model()).step_in_backward(2, hold_gradients="no")
