"""A checkpoint that does not fit is refused whole."""

import copy

import pytest
import torch

import slimstep
from helpers import (
    SHAPES,
    assert_identical,
    build,
    every_method,
    make_params,
    run,
    saved_and_loaded,
    snapshot,
)


def checkpoint_of(method, shapes=SHAPES):
    return saved_and_loaded(run(build(method, make_params(shapes), lr=0.5), 4).state_dict())


def assert_refused(method, checkpoint, match):
    opt = run(build(method, make_params()), 2)
    groups = copy.deepcopy(opt.state_dict()["param_groups"])
    with pytest.raises(ValueError, match=match):
        opt.load_state_dict(checkpoint)
    assert opt.state_dict()["param_groups"] == groups
    untouched = run(build(method, make_params()), 4)
    assert_identical(snapshot(run(opt, 4, start=2)), snapshot(untouched))


@every_method
@pytest.mark.parametrize(
    ("index", "shape"),
    [(3, (20,)), (0, (41, 24)), (0, (40, 23)), (0, (24, 40))],
    # In the last two, the projected moments have the size that the optimizer expects.
    ids=["vector", "channels", "reduced-side", "transposed"],
)
def test_checkpoint_of_other_shapes_is_refused(method, index, shape):
    shapes = [shape if i == index else old for i, old in enumerate(SHAPES)]
    assert_refused(method, checkpoint_of(method, shapes), "shape")


@every_method
def test_checkpoint_of_fewer_parameters_is_refused(method):
    assert_refused(method, checkpoint_of(method, SHAPES[:-1]), "parameter")


@pytest.mark.parametrize(("saved", "method"), [("adamw", "mini"), ("random", "adamw")])
def test_checkpoint_of_another_method_is_refused(saved, method):
    assert_refused(method, checkpoint_of(saved), "(?i)method|apollo")


@every_method
def test_checkpoint_in_a_newer_format_is_refused(method):
    checkpoint = checkpoint_of(method)
    checkpoint["state"][3]["version"] = 3
    assert_refused(method, checkpoint, "newer|version|format")


@pytest.mark.parametrize(
    ("method", "key"), [("adamw", "exp_avg_sq"), ("mini", "update_norm"), ("svd", "basis")]
)
def test_checkpoint_that_lacks_a_tensor_is_refused(method, key):
    checkpoint = checkpoint_of(method)
    del checkpoint["state"][2][key]
    assert_refused(method, checkpoint, key)


@pytest.mark.parametrize("method", ["adamw", "random"])
def test_checkpoint_with_a_cut_off_tensor_is_refused(method):
    checkpoint = checkpoint_of(method)
    checkpoint["state"][2]["exp_avg"] = checkpoint["state"][2]["exp_avg"][:-1]
    assert_refused(method, checkpoint, "exp_avg|shape")


def test_checkpoint_with_an_option_out_of_range_is_refused():
    checkpoint = checkpoint_of("random")
    checkpoint["param_groups"][0]["update_proj_gap"] = 0
    assert_refused("random", checkpoint, "update_proj_gap")


@pytest.mark.parametrize("other", ["SGD", "NAdam", "RAdam", "RMSprop"])
def test_torchs_other_optimizers_are_refused(other):
    checkpoint = run(getattr(torch.optim, other)(make_params(), lr=0.5), 2).state_dict()
    opt = build("adamw", make_params())
    with pytest.raises(ValueError, match="another method"):
        opt.load_state_dict(checkpoint)
    assert opt.param_groups[0]["lr"] == 1e-2


def test_state_that_belongs_to_no_parameter_is_refused():
    opt = run(build("mini", make_params()), 1)
    checkpoint = opt.state_dict()
    checkpoint["state"] = {f"layer.{index}": state for index, state in checkpoint["state"].items()}
    with pytest.raises(ValueError, match="none of its groups"):
        opt.load_state_dict(checkpoint)
    assert opt.state


def test_the_same_names_in_another_order_are_refused():
    named = list(zip("ab", make_params([(4, 4)] * 2), strict=True))
    with pytest.raises(ValueError, match="order"):
        slimstep.AdamW(named[::-1]).load_state_dict(run(slimstep.AdamW(named), 1).state_dict())
