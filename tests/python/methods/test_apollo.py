"""APOLLO and APOLLO-Mini against the fp64 reference and the published package."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import slimstep
from helpers import (
    assert_follows,
    build,
    change_error,
    error_against,
    every_projected_method,
    make_params,
    run,
    set_grads,
)
from slimstep import _reference as reference

TOLERANCE = 1e-4
PROJECTIONS = ["random", "sketch", "svd"]
PROJ_TYPES = ["std", "reverse_std", "left", "right"]
SCALE_TYPES = ["channel", "tensor"]

every_projection = pytest.mark.parametrize("proj", PROJECTIONS)
every_proj_type = pytest.mark.parametrize("proj_type", PROJ_TYPES)
every_scale_type = pytest.mark.parametrize("scale_type", SCALE_TYPES)


def apollo_error(shape, device, proj, rank=5, gap=6, steps=20, before_step=None, **options):
    (p,) = make_params([shape], device)
    options = {"lr": 1e-2, **options}
    opt = slimstep.APOLLOAdamW(
        [{"params": [p]}], rank=rank, proj=proj, update_proj_gap=gap, **options
    )
    model = reference.Apollo(p, proj=proj, **options)
    return error_against(model, opt, steps, lambda step: before_step and before_step(p, step))


@every_projection
@every_proj_type
@every_scale_type
@pytest.mark.parametrize("shape", [(96, 32), (32, 96), (48, 48), (67, 131)], ids=str)
def test_matrices_follow_the_reference(device, shape, proj, proj_type, scale_type):
    error = apollo_error(shape, device, proj, proj_type=proj_type, scale_type=scale_type)
    assert error < TOLERANCE


@every_projection
@every_scale_type
@pytest.mark.parametrize(
    ("shape", "stacked"),
    [
        ((12, 5, 3, 3), False),
        ((40, 3, 5), False),
        ((3, 33, 18), True),
        ((4, 18, 33), True),
        ((1, 20, 9), True),
    ],
    ids=str,
)
def test_convolutions_and_stacks_follow_the_reference(device, shape, stacked, proj, scale_type):
    assert apollo_error(shape, device, proj, stacked=stacked, scale_type=scale_type) < TOLERANCE


@pytest.mark.parametrize("proj", ["random", "sketch"])
@pytest.mark.parametrize("rank", [1, 2, 16, 37, 128])
@pytest.mark.parametrize("shape", [(517, 259), (259, 517)], ids=str)
def test_matrices_of_many_tiles_follow_the_reference(device, shape, rank, proj):
    # At rank 1 a channel's R can cancel to almost nothing, and its scale is then rounding noise.
    scale_type = "tensor" if rank == 1 else "channel"
    error = apollo_error(shape, device, proj, rank, gap=2, steps=4, scale_type=scale_type)
    assert error < TOLERANCE


@every_projection
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 32.0},
        {"scale": 32.0, "scale_front": True},
        {"disable_nl": True},
        {"scale": 4.0, "scale_front": True, "disable_nl": True},
        {"weight_decay": 2.0},
        {"correct_bias": False, "weight_decay": 2.0},
        {"betas": (0.5, 0.9), "eps": 0.1},
        {"betas": (0.0, 0.99)},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_follow_the_reference(device, proj, options):
    assert apollo_error((37, 22), device, proj, **options) < TOLERANCE


@every_proj_type
@pytest.mark.parametrize("shape", [(96, 32), (67, 131), (12, 5, 3, 3)], ids=str)
def test_mini_is_rank_one_with_one_scale_of_128(device, shape, proj_type):
    (p,) = make_params([shape], device)
    opt = build("mini", [p], proj_type=proj_type)
    model = reference.Apollo(p, lr=1e-2, scale_type="tensor", scale=128, proj_type=proj_type)
    assert error_against(model, opt) < TOLERANCE
    assert opt.projection(p).shape[-1] == 1


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    stack=st.sampled_from([(), (), (2,), (3,)]),
    matrix=st.tuples(st.integers(2, 70), st.integers(2, 70)),
    proj=st.sampled_from(PROJECTIONS),
    rank=st.integers(2, 80),
    gap=st.integers(1, 5),
    options=st.fixed_dictionaries(
        {
            "proj_type": st.sampled_from(PROJ_TYPES),
            "scale_type": st.sampled_from(SCALE_TYPES),
            "scale": st.sampled_from([0.25, 1.0, 128.0]),
            "scale_front": st.booleans(),
            "disable_nl": st.booleans(),
            "correct_bias": st.booleans(),
            "weight_decay": st.sampled_from([0.0, 0.5]),
        }
    ),
)
def test_any_combination_follows_the_reference(stack, matrix, proj, rank, gap, options):
    # The large eps keeps Adam from magnifying rounding noise where an entry of R is near zero.
    options = {**options, "stacked": bool(stack), "eps": 1e-2}
    assert apollo_error(stack + matrix, "cpu", proj, rank, gap, steps=6, **options) < TOLERANCE


@pytest.mark.parametrize("correct_bias", [True, False])
@pytest.mark.parametrize(("shape", "rank"), [((37,), 4), ((), 4), ((21, 13), None)], ids=str)
def test_unprojected_parameters_get_adam_and_decay_after_it(device, shape, rank, correct_bias):
    options = {"lr": 1e-2, "eps": 0.1, "weight_decay": 2.0, "correct_bias": correct_bias}
    p, idle = make_params([shape, (8, 8)], device)
    start = p.detach().clone()
    groups = [{"params": [p], "rank": rank}, {"params": [idle]}]
    opt = slimstep.APOLLOAdamW(groups, rank=4, **options)
    model = reference.Adam(p, **options)
    for step in range(20):
        set_grads(opt, step)
        opt.step()
        model.step(p.grad)
    assert change_error(p, model.weight, start) < TOLERANCE


@every_projection
@pytest.mark.parametrize("idle_steps", [(0,), (3, 4), (6,)], ids=["first", "between", "renewal"])
def test_idle_expert_follows_the_reference(device, proj, idle_steps):
    def silence(p, step):
        if step in idle_steps:
            p.grad[1].zero_()

    assert apollo_error((3, 33, 18), device, proj, before_step=silence, stacked=True) < TOLERANCE


@every_projected_method
@pytest.mark.parametrize("zero_step", [0, 2, 3])
def test_zero_gradient_does_not_freeze_a_matrix(device, method, zero_step):
    def later_movement(factor):
        (p,) = make_params([(40, 24)], device)
        opt = run(build(method, [p]), zero_step)
        set_grads(opt, zero_step)
        p.grad *= factor
        opt.step()
        before = p.detach().clone()
        run(opt, 15, start=zero_step + 1)
        assert opt.skipped_updates == 0
        return (p - before).norm()

    assert later_movement(0.0) > 0.4 * later_movement(1.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("method", ["mini", "random", "sketch", "svd"])
@pytest.mark.parametrize("shape", [(131, 67), (67, 131)], ids=str)
def test_16_bit_weights_follow_the_reference_to_their_precision(device, shape, method, dtype):
    (p,) = make_params([shape], device, dtype)
    opt = build(method, [p])
    group = opt.param_groups[0]
    model = reference.Apollo(p, lr=1e-2, scale_type=group["scale_type"], scale=group["scale"])
    assert error_against(model, opt, steps=10) < 0.1


@pytest.mark.parametrize("shape", [(40, 24), (24, 40), (32, 32)], ids=str)
@pytest.mark.parametrize("scale_front", [False, True])
@pytest.mark.parametrize(
    ("proj_type", "scale_type"),
    # apollo-torch scales channels on the standard side only.
    [("std", "channel"), *((proj_type, "tensor") for proj_type in PROJ_TYPES)],
)
def test_svd_follows_apollo_torch_up_to_a_renewal(shape, scale_front, proj_type, scale_type):
    apollo_torch = pytest.importorskip("apollo_torch")

    def make(cls):
        matrix, vector = make_params([shape, (19,)])
        projected = {
            "params": [matrix],
            "rank": 4,
            "proj": "svd",
            "scale_type": scale_type,
            "scale": 4.0,
            "update_proj_gap": 10,
            "proj_type": proj_type,
        }
        groups = [{"params": [vector]}, projected]
        return cls(groups, lr=1e-2, weight_decay=0.5, scale_front=scale_front)

    assert_follows(make(slimstep.APOLLOAdamW), make(apollo_torch.APOLLOAdamW), 10, 2e-3)


@every_projection
@every_scale_type
@pytest.mark.parametrize(
    "options", [{}, {"scale": 9.0, "scale_front": True, "correct_bias": False}]
)
def test_the_limiters_floor_follows_the_reference(device, proj, scale_type, options):
    def shrink(p, step):
        p.grad *= 1e-9 if step < 4 else 1

    options = {"scale_type": scale_type, "before_step": shrink, **options}
    assert apollo_error((96, 32), device, proj, **options) < TOLERANCE


@pytest.mark.parametrize("method", ["mini", "random", "sketch", "svd"])
@pytest.mark.parametrize(
    "sizes",
    [[1e-9], [1e-7] * 60, [1] * 60 + [1e-5] * 150, [1] * 60 + [0] * 150 + [1e-4]],
    ids=["first", "slow-start", "lull", "idle-expert"],
)
def test_the_update_is_back_at_half_its_size_40_steps_after_small_gradients(method, sizes):
    def last_update(sizes):
        (p,) = make_params([(96, 48)])
        opt = build(method, [p], update_proj_gap=200)
        for step, size in enumerate([*sizes, *[1] * 40]):
            set_grads(opt, 3 * step)
            p.grad *= 1e-3 * size
            p.data.zero_()
            opt.step()
        return p.norm().item()

    assert last_update(sizes) > 0.5 * last_update([1] * len(sizes))
