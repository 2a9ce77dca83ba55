"""NaN, infinity and overflow in a gradient never reach the weights or the state."""

import math
import os

import pytest
import torch

from helpers import (
    assert_identical,
    build,
    every_dtype,
    every_method,
    every_projected_method,
    make_params,
    params_of,
    resumed,
    run,
    set_grads,
    state_tensors,
    user_warnings,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*non-finite"),
    pytest.mark.usefixtures("late_flags"),
]
every_poison = pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 1e30])


def poisoned_step(opt, step, poison=math.nan, where=-1):
    """One step in which the first parameter's gradient holds `poison`."""
    set_grads(opt, step)
    grad = params_of(opt)[0].grad
    grad.view(-1)[where] = torch.tensor(poison).to(grad)
    opt.step()


def moments(opt, p):
    return {key: value.clone() for key, value in opt.state[p].items() if key.startswith("exp_avg")}


def all_finite(opt):
    return all(tensor.isfinite().all() for tensor in params_of(opt) + state_tensors(opt))


@every_projected_method
@every_poison
@pytest.mark.parametrize("shape", [(37, 23), (23, 37)], ids=str)
def test_projected_matrix_skips_the_step_and_others_do_not(device, method, poison, shape):
    bad, good = make_params([shape, shape], device)
    opt = run(build(method, [bad, good], weight_decay=0.5), 2)
    weight, before = bad.detach().clone(), moments(opt, bad)
    poisoned_step(opt, 2, poison)

    assert torch.equal(bad, weight)
    assert_identical(moments(opt, bad), before)
    assert opt.skipped_updates == 1
    assert opt.state[bad]["step"] == 3
    clean = run(build(method, make_params([shape, shape], device), weight_decay=0.5), 3)
    assert torch.equal(good, params_of(clean)[1])


@every_poison
@pytest.mark.parametrize("method", ["adamw", "mini"])
def test_elementwise_update_skips_only_the_bad_elements(device, method, poison):
    shapes, bad = [(301,), (8, 8)], [0, 100, 300]
    opt, clean = (run(build(method, make_params(shapes, device)), 2) for _ in range(2))
    p = params_of(opt)[0]
    weight, before = p.detach().clone(), moments(opt, p)
    poisoned_step(opt, 2, poison, where=bad)

    twin = params_of(run(clean, 3, start=2))[0]
    expected, expected_moments = twin.detach(), moments(clean, twin)
    expected[bad] = weight[bad]
    for key, moment in expected_moments.items():
        moment[bad] = before[key][bad]
    assert_identical(p.data, expected)
    assert_identical(moments(opt, p), expected_moments)
    assert opt.skipped_updates == 1


@every_projected_method
def test_one_bad_expert_does_not_stop_the_others(device, method):
    (p,) = make_params([(3, 20, 9)], device)
    opt = run(build(method, [p], stacked=True), 2)
    before = p.detach().clone()
    poisoned_step(opt, 2)
    assert [torch.equal(*pair) for pair in zip(p, before, strict=True)] == [False, False, True]
    assert opt.skipped_updates == 1


@every_method
@every_dtype
@pytest.mark.parametrize("bad_step", [0, 3], ids=["first", "renewal"])
@pytest.mark.parametrize("poison", [math.nan, 1e30])
def test_training_recovers_after_a_bad_gradient(device, method, dtype, bad_step, poison):
    (p,) = make_params([(1100, 9)], device, dtype)
    opt = run(build(method, [p]), bad_step)
    poisoned_step(opt, bad_step, poison)
    assert all_finite(opt)
    before = p.detach().clone()
    assert all_finite(run(opt, 8, start=bad_step + 1))
    assert (p - before).float().square().mean().sqrt() > 1e-3
    assert opt.skipped_updates == 1


@every_method
def test_only_the_first_bad_gradient_warns_and_all_are_counted(device, method):
    opt = build(method, make_params(device=device))
    with user_warnings() as messages:
        for step in range(3):
            poisoned_step(opt, step)
        assert opt.skipped_updates == 3
        run(opt, 5, start=3)  # a GPU reports a step late
    (message,) = messages
    assert "non-finite" in message


@every_method
@pytest.mark.parametrize("is_watched", [False, True])
def test_too_many_bad_gradients_in_a_row_raise_at_a_fixed_step(
    device, late_flags, method, is_watched
):
    """A replica that reads the count or saves after each step must not raise before the rest."""
    opt = build(method, make_params(device=device), max_consecutive_skips=3)
    last = 3 if late_flags or device.type == "cuda" else 2
    for step in range(last):
        poisoned_step(opt, step)
        assert not is_watched or opt.skipped_updates == step + 1
    with pytest.raises(RuntimeError, match="parameter 0"):
        poisoned_step(opt, last)
    assert all_finite(opt)


def test_a_count_finds_its_parameter_after_a_group_is_removed(device):
    first, second = make_params([(8, 8), (8, 8)], device)
    opt = build("mini", [first])
    opt.add_param_group({"params": [second]})
    set_grads(opt, 0)
    second.grad[0, 0] = math.nan
    opt.step()
    del opt.param_groups[0]
    assert opt.skipped_updates == opt.state[second]["skipped"] == 1


@every_method
def test_a_good_gradient_restarts_the_run_of_bad_ones(device, method):
    opt = build(method, make_params(device=device), max_consecutive_skips=3)
    for step in range(9):
        poisoned_step(opt, step, 1.0 if step % 3 == 2 else math.nan)
    assert opt.skipped_updates == 6


def test_no_limit_never_raises(device):
    opt = build("mini", make_params([(8, 8)], device), max_consecutive_skips=None)
    for step in range(110):
        poisoned_step(opt, step)
    assert opt.skipped_updates == 110


def test_counts_survive_a_checkpoint(device):
    opt = build("mini", make_params(device=device), max_consecutive_skips=3)
    poisoned_step(opt, 0)
    poisoned_step(opt, 1)
    restart = resumed(opt, "mini")
    assert restart.skipped_updates == 2
    with pytest.raises(RuntimeError):
        for step in range(2, 4):  # a GPU reports a step late
            poisoned_step(restart, step)
            assert restart.skipped_updates == step + 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_free_an_optimizer_whose_flags_are_on_their_way(device):
    """Freeing pinned memory there would call CUDA, and abort."""
    opt = run(build("mini", make_params(device=device)), 1)
    if (worker := os.fork()) == 0:
        try:
            del opt._core
        finally:
            os._exit(0)
    assert os.waitpid(worker, 0)[1] == 0
    assert opt.skipped_updates == 0
