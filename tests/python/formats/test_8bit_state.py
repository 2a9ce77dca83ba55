"""8-bit moments: their size, their errors beside fp32, and moving between formats."""

import pytest
import torch
from torch import nn

import slimstep
import state_errors
from helpers import (
    assert_follows,
    assert_identical,
    build,
    every_dtype,
    every_method,
    make_params,
    params_of,
    resumed,
    run,
    saved_and_loaded,
    snapshot,
    weights,
)
from state_errors import BLOCK, SIZE

LARGE = [(4200, 9), (9, 4200), (5003,), (19,)]  # 8-bit moments even at rank 1, but for the last


def test_both_moments_take_about_two_bytes_an_element():
    assert 2 <= state_errors.bytes_per_element(slimstep.AdamW8bit) <= 2.07


@pytest.mark.parametrize("gradient_size", [1e-7, 1.0, 1e4])
def test_update_is_close_at_any_gradient_size(gradient_size):
    assert state_errors.update_error(slimstep.AdamW8bit, gradient_size) < 0.04


def test_outlier_does_not_blow_up_its_neighbours_steps():
    assert state_errors.largest_step_beside_outliers(slimstep.AdamW8bit) <= 15


def test_second_moment_decays_after_gradients_shrink():
    assert state_errors.step_ratio_after_shrinking(slimstep.AdamW8bit) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("beta2", [0.95, 0.999])
def test_weights_stop_when_their_gradient_does(beta2):
    assert state_errors.drift_ratio(slimstep.AdamW8bit, beta2) <= 3


@pytest.mark.parametrize(
    "reshape",
    [
        pytest.param(lambda grad: torch.full_like(grad, 0.3), id="constant"),
        pytest.param(torch.abs, id="positive"),
        pytest.param(lambda grad: -grad.abs(), id="negative"),
        pytest.param(lambda grad: grad * (torch.arange(SIZE) // BLOCK % 2), id="zero-blocks"),
        pytest.param(lambda grad: grad * (torch.arange(SIZE) % 3 == 0), id="exact-zeros"),
        pytest.param(lambda grad: grad[: SIZE - BLOCK + 1], id="last-block-of-one"),
        pytest.param(lambda grad: grad[: SIZE - 1], id="last-block-one-short"),
    ],
)
def test_awkward_blocks_work(device, reshape):
    grads = [reshape(grad).to(device) for grad in state_errors.gaussians(50)]
    ours, exact = (
        state_errors.last_updates(make, grads)[0]
        for make in (slimstep.AdamW8bit, torch.optim.AdamW)
    )
    assert (ours - exact).norm() < 0.04 * exact.norm()
    assert (ours - exact).abs().max() < 0.1
    assert not ours[grads[-1] == 0].any()


def test_first_step_is_taken_before_the_moments_are_encoded(device):
    ours, exact = (build(method, make_params(LARGE, device)) for method in ("adamw8", "adamw"))
    assert_follows(ours, exact, 1, 1e-5)


@pytest.mark.parametrize(
    ("size", "options", "is_8_bit"),
    [(4095, {}, False), (4096, {}, True), (300, {"min_8bit_size": 300}, True)],
)
def test_small_state_stays_fp32(size, options, is_8_bit):
    (p,) = make_params([(size,)], dtype=torch.bfloat16)
    state = run(build("adamw8", [p], **options), 1).state[p]
    dtypes = (state["exp_avg"].dtype, state["exp_avg_sq"].dtype)
    assert dtypes == ((torch.int8, torch.uint8) if is_8_bit else (torch.float32, torch.float32))


@every_method
def test_every_method_takes_8_bit_state(device, method):
    small, exact = (build(method, make_params(LARGE, device), state_bits=n) for n in (8, 32))
    assert_follows(small, exact, 8, 0.05)
    assert small.memory_report().state_bytes < exact.memory_report().state_bytes


@every_method
@pytest.mark.parametrize(("saved", "wanted"), [(32, 8), (8, 32), (8, 16)])
def test_checkpoint_loads_into_other_bits(device, method, saved, wanted):
    opt = run(build(method, make_params(LARGE, device), state_bits=saved), 4)
    restart = resumed(opt, method, state_bits=wanted)
    fresh = build(method, make_params(LARGE), state_bits=wanted)
    assert restart.param_groups[0]["state_bits"] == wanted
    assert restart.memory_report().state_bytes == fresh.memory_report().state_bytes
    assert_follows(restart, opt, 2, 0.05)


def test_decoding_and_encoding_again_gives_the_same_codes(device):
    opt = run(build("adamw8", make_params(LARGE, device)), 20)
    again = resumed(resumed(opt, "adamw"), "adamw8")
    for before, after in zip(opt.state.values(), again.state.values(), strict=True):
        for key in ("exp_avg", "exp_avg_sq"):
            assert torch.equal(after[key], before[key])


@pytest.mark.parametrize(("method", "tolerance"), [("adamw", 1e-4), ("adamw8", 0.04)])
def test_run_switches_from_torchs_adamw_in_the_middle(device, method, tolerance):
    theirs = torch.optim.AdamW(make_params(LARGE, device), lr=0.03, betas=(0.8, 0.95))
    run(theirs, 10)
    ours = resumed(theirs, method)
    assert [ours.state[p]["step"] for p in params_of(ours)] == [10] * len(LARGE)
    assert_follows(ours, theirs, 5, tolerance)


def test_torch_checkpoint_with_amsgrad_is_refused():
    theirs = run(torch.optim.AdamW(make_params(), amsgrad=True), 2)
    ours = build("adamw", map(nn.Parameter, weights(theirs)))
    with pytest.raises(ValueError, match="amsgrad"):
        ours.load_state_dict(saved_and_loaded(theirs.state_dict()))
    assert not ours.state


@every_dtype
def test_thread_count_does_not_change_the_bits(dtype):
    def trained(threads):
        torch.set_num_threads(threads)
        return snapshot(run(build("adamw8", make_params([(1031, 517)], dtype=dtype)), 3))

    assert_identical(trained(2), trained(1))
