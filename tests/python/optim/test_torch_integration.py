"""Schedulers, autograd, mixed precision, and wrappers that reach into an optimizer."""

import copy
import math

import pytest
import torch
from torch import nn

import slimstep
from helpers import (
    METHODS,
    SHAPES,
    assert_identical,
    build,
    error_against,
    every_dtype,
    every_method,
    make_model,
    make_params,
    noise,
    params_of,
    run,
    set_grads,
    snapshot,
    tiny_llama,
    weights,
)
from slimstep import _reference as reference


def loss_of(model, seed=0):
    inputs = noise((8, 24), seed).to(model[0].weight)
    return model(inputs).float().square().mean()


@pytest.mark.parametrize(
    ("method", "rule"), [("adamw", reference.AdamW), ("random", reference.Apollo)]
)
def test_one_cycle_schedule_drives_lr_and_betas(device, method, rule):
    (p,) = make_params([(40, 24)], device)
    opt, model = build(method, [p]), rule(p)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, max_lr=0.05, total_steps=20)

    def follow_schedule(step):
        if step > 0:
            scheduler.step()
        model.lr, model.betas = opt.param_groups[0]["lr"], opt.param_groups[0]["betas"]

    assert error_against(model, opt, before_step=follow_schedule) < 1e-4


def test_options_are_read_afresh_at_each_step(device):
    (p,) = make_params([(40, 24)], device)
    opt, model = build("sketch", [p]), reference.Apollo(p, lr=1e-2)
    changes = {3: ("scale", 9.0), 6: ("weight_decay", 1.0), 9: ("eps", 0.5), 12: ("lr", 0.03)}

    def change(step):
        if step in changes:
            name, value = changes[step]
            opt.param_groups[0][name] = value
            setattr(model, name, value)

    assert error_against(model, opt, before_step=change) < 1e-4


@every_method
def test_lr_may_be_a_tensor_that_changes_in_place(device, method):
    def scheduled(lr):
        opt = build(method, make_params(SHAPES, device), lr=lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, gamma=0.5)
        for step in range(3):
            run(opt, step + 1, start=step)
            scheduler.step()
        return snapshot(opt)

    assert_identical(scheduled(torch.tensor(2.0**-6)), scheduled(2.0**-6))


@every_method
@every_dtype
def test_zero_lr_moves_nothing(device, method, dtype):
    opt = build(method, make_params(SHAPES, device, dtype), lr=0.0, weight_decay=0.1)
    start = weights(opt)
    assert_identical(weights(run(opt, 3)), start)


@every_method
def test_closure_runs_once_with_gradients_enabled(method):
    model, twin = make_model(), make_model()
    opt, twin_opt = METHODS[method](model, lr=1e-2), METHODS[method](twin, lr=1e-2)
    losses = []

    def closure():
        losses.append(loss_of(model))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert [opt.step(closure)] == losses
    loss_of(twin).backward()
    assert twin_opt.step() is None
    assert_identical(snapshot(opt), snapshot(twin_opt))


@every_method
def test_step_hooks_run_once(method):
    opt = build(method, make_params())
    calls = []
    opt.register_step_pre_hook(lambda *_: calls.append("before"))
    opt.register_step_post_hook(lambda *_: calls.append("after"))
    run(opt, 1)
    assert calls == ["before", "after"]


@every_method
@pytest.mark.parametrize("index", [0, 3], ids=["matrix", "vector"])
def test_autograd_notices_a_graph_made_stale_by_a_step(device, method, index):
    params = make_params(SHAPES, device)
    stale = params[index].square().sum()
    run(build(method, params), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@every_method
def test_autocast_does_not_reach_into_a_step(device, method):
    with torch.autocast(device.type, dtype=torch.bfloat16):
        inside = run(build(method, make_params(SHAPES, device)), 4)
        assert torch.is_autocast_enabled(device.type)
    assert_identical(snapshot(inside), snapshot(run(build(method, make_params(SHAPES, device)), 4)))


@every_method
def test_default_dtype_does_not_reach_into_a_step(method):
    def stepped(default):
        opt = build(method, make_params())
        set_grads(opt, 0)
        torch.set_default_dtype(default)
        try:
            opt.step()
        finally:
            torch.set_default_dtype(torch.float32)
        return snapshot(opt)

    assert_identical(stepped(torch.bfloat16), stepped(torch.float32))


@every_method
def test_grad_scaler_unscales_and_skips_by_itself_under_autocast(device, method):
    # bf16, where scaling by a power of two is exact.
    mixed_loss_of = torch.autocast(device.type, dtype=torch.bfloat16)(loss_of)
    model, twin = make_model(device), make_model(device)
    opt, twin_opt = METHODS[method](model, lr=1e-2), METHODS[method](twin, lr=1e-2)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)
    for step in range(4):
        overflows = step == 2
        model.zero_grad()
        scaler.scale(mixed_loss_of(model, step) * (math.inf if overflows else 1.0)).backward()
        scaler.step(opt)
        scaler.update()
        if not overflows:
            twin.zero_grad()
            mixed_loss_of(twin, step).backward()
            twin_opt.step()
    assert scaler.get_scale() == 512.0
    assert_identical(snapshot(opt), snapshot(twin_opt))


@every_method
def test_parameters_swapped_before_the_first_step_are_the_ones_trained(device, method):
    """accelerate reloads the empty state, then puts the sharded parameters in the groups."""
    placeholders = make_params([(1,)] * (len(SHAPES) - 1) + [(8, 8)], "meta")
    opt = build(method, placeholders)
    opt.load_state_dict(opt.state_dict())
    opt.param_groups[0]["params"] = make_params(SHAPES, device)
    expected = run(build(method, make_params(SHAPES, device)), 4)
    assert_identical(snapshot(run(opt, 4)), snapshot(expected))


@every_method
def test_parameters_swapped_with_their_state_in_mid_run_go_on(device, method):
    opt = run(build(method, make_params(SHAPES, device)), 2)
    old, old_weights = params_of(opt), weights(opt)
    for index, p in enumerate(old):
        new = opt.param_groups[0]["params"][index] = nn.Parameter(p.detach().clone())
        opt.state[new] = opt.state.pop(p)
    expected = run(build(method, make_params(SHAPES, device)), 5)
    assert_identical(snapshot(run(opt, 5, start=2)), snapshot(expected))
    assert_identical([p.data for p in old], old_weights)


@every_method
def test_weights_moved_to_new_storage_go_on(device, method):
    opt = run(build(method, make_params(SHAPES, device)), 2)
    for p in params_of(opt):
        p.data = p.data.clone()
    expected = run(build(method, make_params(SHAPES, device)), 5)
    assert_identical(snapshot(run(opt, 5, start=2)), snapshot(expected))


@every_method
@pytest.mark.parametrize("own_steps", [0, 1])
def test_state_written_straight_into_the_optimizer_is_used(device, method, own_steps):
    """ZeroRedundancyOptimizer loads this way."""
    source = run(build(method, make_params(SHAPES, device, torch.bfloat16)), 5)
    opt = run(build(method, make_params(SHAPES, device, torch.bfloat16)), own_steps)
    for p, original in zip(params_of(opt), params_of(source), strict=True):
        p.data.copy_(original)
        opt.state[p] = copy.deepcopy(source.state[original])
    assert_identical(snapshot(run(opt, 8, start=5)), snapshot(run(source, 8, start=5)))


@every_method
def test_clearing_the_state_starts_afresh(device, method):
    opt = run(build(method, make_params(SHAPES, device)), 2)
    opt.state.clear()
    fresh = build(method, map(nn.Parameter, weights(opt)))
    assert_identical(snapshot(run(opt, 4)), snapshot(run(fresh, 4)))


def test_group_added_later_keeps_its_own_options(device):
    first, second = make_params([(40, 24), (40, 24)], device)
    start = second.detach().clone()
    opt = run(build("random", [first]), 2)
    opt.add_param_group({"params": [second], "rank": 7, "lr": 0.0})
    run(opt, 3, start=2)
    assert opt.projection(first).shape == (24, 4)
    assert opt.projection(second).shape == (24, 7)
    assert torch.equal(second, start)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("cls", [slimstep.APOLLOMini, slimstep.APOLLOAdamW])
def test_llama_learns_in_a_loop_like_the_trainers(device, cls, dtype):
    model = tiny_llama().to(device, dtype)
    opt = cls(model, lr=1e-2)
    tokens = torch.randint(64, (2, 16)).to(device)
    losses = []
    for _ in range(20):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        model.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
