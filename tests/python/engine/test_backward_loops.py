"""Loops whose meaning stepping in backward would change: each is right, or raises."""

import math

import pytest
import torch
from torch import nn

import slimstep
from helpers import METHODS, assert_identical, every_method, make_model, noise, weights


def started(method="adamw", *arguments, **keywords):
    model = make_model()
    opt = METHODS[method](model, lr=1e-2)
    opt.step_in_backward(*arguments, **keywords)
    return model, opt


def backward(model, batch=0):
    model(noise((16, 24), batch)).square().sum().backward()


def step_counts(model, opt):
    return [opt.state[p]["step"] for p in model.parameters()]


@pytest.mark.parametrize("in_closure", [False, True])
def test_a_loop_that_accumulates_by_itself_is_told_of_accumulation_steps(in_closure):
    model, opt = started()
    with pytest.raises(RuntimeError, match="took 3 steps.*accumulation_steps=1"):
        for _ in range(2):
            backward(model), backward(model)
            opt.step(lambda: backward(model)) if in_closure else (backward(model), opt.step())


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_gan_raises_unless_the_discriminator_is_frozen_for_the_generators_loss(is_frozen):
    (critic, opt), generator = started(), nn.Linear(4, 24)

    def train():
        for _ in range(3):
            backward(critic)
            opt.step()
            critic.requires_grad_(not is_frozen)
            critic(generator(torch.ones(4))).sum().backward()
            critic.requires_grad_(True)

    if is_frozen:
        train()
        assert step_counts(critic, opt) == [3] * 4
    else:
        pytest.raises(RuntimeError, train).match("GAN")


def test_a_loop_without_step_may_end_its_last_window_with_one():
    model, opt = started("adamw", 2)
    for batch in range(7):
        backward(model, batch)
    opt.step()
    assert step_counts(model, opt) == [4] * 4


@pytest.mark.parametrize("owner", [0, 1], ids=["model", "optimizer"])
def test_windows_that_are_always_dropped_raise(owner):
    run = started("galore", 3)
    with pytest.raises(RuntimeError, match="nothing is training.*accumulation_steps=3"):
        for _ in range(25):
            run[owner].zero_grad()
            backward(run[0])
    assert not run[1].state


@pytest.mark.parametrize("owner", [0, 1], ids=["model", "optimizer"])
def test_dropping_a_window_now_and_then_leaves_no_trace_of_it(owner):
    run, clean = (started("galore", 2) for _ in range(2))
    for step in range(30):
        backward(run[0], 1000)
        run[owner].zero_grad()
        for model, opt in (run, clean):
            backward(model, 2 * step), backward(model, 2 * step + 1)
            opt.step()
    assert_identical(weights(run[1]), weights(clean[1]))


@every_method
@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("starts_over", [False, True])
def test_a_backward_that_is_tried_again_steps_each_parameter_once(method, steps, starts_over):
    model, opt = started(method, steps)
    for _ in range(2 * steps - 1):
        backward(model)
    hidden = model[:2](noise((16, 24), 0))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[2](hidden).square().sum().backward()
    reached = model[2].weight.detach().clone()
    if starts_over:
        opt.zero_grad()
    for _ in range(steps if starts_over else 1):
        backward(model)
    assert step_counts(model, opt) == [2] * 4
    assert model[2].weight.equal(reached)
    for _ in range(steps):
        backward(model)
    assert step_counts(model, opt) == [3] * 4


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
@pytest.mark.parametrize("first_clipped_step", [0, 3])
def test_clipping_in_the_loop_raises_at_once_even_where_it_would_not_bind(clip, first_clipped_step):
    model, opt = started()
    for _ in range(first_clipped_step):
        backward(model)
        opt.step()
    backward(model)
    clip(model.parameters(), 1e9)
    with pytest.raises(RuntimeError, match="approx_max_grad_norm"):
        opt.step()


@pytest.mark.parametrize("max_norm", [1.0, math.inf])
@pytest.mark.parametrize("calls_step", [False, True])
def test_with_its_own_clipping_the_loops_measures_the_true_norm_and_changes_nothing(
    max_norm, calls_step
):
    (model, opt), (other, plain) = (started(approx_max_grad_norm=max_norm) for _ in range(2))
    for batch in range(3):
        backward(model, batch), backward(other, batch)
        if calls_step or batch == 0:
            seen = nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            assert seen.item() == pytest.approx(opt.grad_norm, rel=1e-5) and seen > 2
        if calls_step:
            opt.step()
        plain.step()
        assert all(p.grad is None for p in other.parameters())
    assert_identical(weights(opt), weights(plain))


def test_another_optimizer_does_not_take_the_marker_for_a_gradient():
    model, opt = started()
    other = slimstep.AdamW(model)
    backward(model)
    other.step()
    assert opt.state and not other.state


@pytest.mark.parametrize("clears", [False, True])
def test_clipping_raises_in_a_loop_without_step_too(clears):
    model, opt = started()
    backward(model)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="approx_max_grad_norm"):
        opt.zero_grad() if clears else backward(model)


def replace_gradients(model, make):
    for p in model.parameters():
        p.grad = None if p.grad is None else make(p.grad)


def test_clipping_by_replacement_raises():
    model, opt = started()
    backward(model)
    replace_gradients(model, lambda it: it.clamp(-1, 1))
    with pytest.raises(RuntimeError, match="approx_max_grad_norm"):
        opt.step()


@pytest.mark.parametrize("calls_step", [False, True])
@pytest.mark.parametrize(
    ("steps", "meddle"),
    [
        (1, lambda model: replace_gradients(model, torch.nan_to_num)),
        (1, lambda model: model.zero_grad(set_to_none=False)),
        (2, lambda model: model.double().float()),
    ],
    ids=["replaced", "zeroed", "converted"],
)
def test_harmless_meddling_after_backward_changes_nothing(steps, meddle, calls_step):
    (model, opt), (other, plain) = (started("galore", steps) for _ in range(2))
    for batch in range(6):
        backward(model, batch), backward(other, batch)
        meddle(model)
        if calls_step and batch % steps == steps - 1:
            opt.step()
    assert_identical(weights(opt), weights(plain))


def test_a_parameter_may_be_frozen_inside_a_window():
    model, opt = started("adamw", 2)
    backward(model)
    model[2].bias.requires_grad_(False)
    backward(model)
    assert step_counts(model, opt) == [1] * 4
