"""Defaults, the checks on options, and the warnings about likely mistakes."""

import math

import pytest
import torch

import slimstep
from helpers import (
    assert_identical,
    build,
    make_model,
    make_params,
    run,
    snapshot,
    user_warnings,
)

OUT_OF_RANGE = [
    ("lr", -0.5),
    ("lr", math.nan),
    ("lr", math.inf),
    ("betas", (1.5, 0.999)),
    ("betas", (0.9, 1.0)),
    ("betas", (-0.25, 0.999)),
    ("eps", -0.5),
    ("weight_decay", -0.5),
    ("rank", 0),
    ("rank", -3),
    ("update_proj_gap", 0),
    ("proj", "gaussian"),
    ("proj_type", "sideways"),
    ("proj_type", "full"),
    ("scale", -2.5),
    ("scale_type", "row"),
    ("svd_method", "fast"),
    ("state_bits", 12),
    ("basis_bits", 12),
    ("min_8bit_size", -7),
    ("max_consecutive_skips", -7),
]
WRONG_TYPE = [
    ("lr", "fast"),
    ("betas", 0.75),
    ("rank", 2.5),
    ("rank", "16"),
    ("rank", True),
    ("update_proj_gap", 2.5),
    ("proj", 17),
    ("stacked", "yes"),
    ("seed", 2.5),
]
every_bad_option = pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        pytest.param(name, value, error, id=f"{name}={value}")
        for cases, error in [(OUT_OF_RANGE, ValueError), (WRONG_TYPE, TypeError)]
        for name, value in cases
    ],
)


def assert_names(raised, name, value):
    message = str(raised.value)
    assert name in message or (name == "betas" and "beta" in message)
    parts = value if isinstance(value, tuple) else (value,)
    assert any(str(part).removesuffix(".0") in message for part in parts)


@every_bad_option
def test_bad_keyword_is_named_with_its_value(name, value, error):
    with pytest.raises(error) as raised:
        build("random", make_params(), **{name: value})
    assert_names(raised, name, value)


@every_bad_option
def test_bad_group_key_is_refused_at_construction(name, value, error):
    with pytest.raises(error) as raised:
        slimstep.APOLLOAdamW([{"params": make_params(), name: value}], rank=4)
    assert_names(raised, name, value)


@every_bad_option
def test_group_made_bad_later_is_refused_before_anything_changes(name, value, error):
    opt = slimstep.APOLLOAdamW([{"params": [p]} for p in make_params()], rank=4)
    before = snapshot(run(opt, 1))
    opt.param_groups[1][name] = value
    with pytest.raises(error) as raised:
        run(opt, 2, start=1)
    assert_names(raised, name, value)
    assert_identical(snapshot(opt), before)


def test_bad_added_group_is_refused_and_not_kept():
    first, second = make_params([(8, 8), (8, 8)])
    opt = build("random", [first])
    with pytest.raises(ValueError, match="rank"):
        opt.add_param_group({"params": [second], "rank": 0})
    assert len(opt.param_groups) == 1


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("proj", "gaussian", ["random", "sketch", "svd"]),
        ("scale_type", "row", ["channel", "tensor"]),
        ("state_bits", 7, ["32", "16"]),
        ("rank", 0, ["1"]),
    ],
)
def test_error_says_what_is_allowed(name, value, allowed):
    with pytest.raises(ValueError) as raised:
        build("random", make_params(), **{name: value})
    assert [word for word in allowed if word not in str(raised.value)] == []


@pytest.mark.parametrize("method", ["adamw", "mini", "random"])
def test_unknown_keyword_is_a_type_error(method):
    with pytest.raises(TypeError, match="momentum_decay"):
        build(method, make_params(), momentum_decay=0.5)


@pytest.mark.parametrize(
    ("name", "value"),
    [("rank", 8), ("rank", None), ("proj", "sketch"), ("proj_type", "left"), ("stacked", True)],
)
def test_changing_the_projection_once_state_exists_is_refused(name, value):
    opt = run(build("random", make_params([(40, 6, 5)])), 1)
    before = snapshot(opt)
    opt.param_groups[0][name] = value
    with pytest.raises(ValueError, match=name):
        run(opt, 2, start=1)
    assert_identical(snapshot(opt), before)


def test_changing_the_projection_before_the_first_step_takes_effect():
    opt = build("random", make_params())
    opt.param_groups[0].update(rank=6, proj="sketch")
    expected = run(build("sketch", make_params(), rank=6), 2)
    assert_identical(snapshot(run(opt, 2)), snapshot(expected))


APOLLO_DEFAULTS = {
    "lr": 1e-3,
    "betas": (0.9, 0.999),
    "eps": 1e-6,
    "weight_decay": 0.0,
    "correct_bias": True,
    "scale_front": False,
    "disable_nl": False,
    "proj": "random",
    "proj_type": "std",
    "update_proj_gap": 200,
    "stacked": False,
    "state_bits": None,
    "stochastic_rounding": True,
    "seed": 0,
    "max_consecutive_skips": 100,
}


@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (
            slimstep.APOLLOAdamW,
            APOLLO_DEFAULTS | {"rank": 128, "scale_type": "channel", "scale": 1},
        ),
        (slimstep.APOLLOMini, APOLLO_DEFAULTS | {"rank": 1, "scale_type": "tensor", "scale": 128}),
        (slimstep.AdamW, {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}),
    ],
)
def test_defaults_are_the_published_ones(cls, expected):
    opt = cls(make_model())
    assert isinstance(opt, torch.optim.Optimizer)
    assert {name: opt.param_groups[0][name] for name in expected} == expected


@pytest.mark.parametrize("cls", [slimstep.APOLLOAdamW, slimstep.APOLLOMini])
def test_positional_arguments_are_in_the_published_order(cls):
    names = ["lr", "betas", "eps", "weight_decay", "correct_bias", "scale_front", "disable_nl"]
    values = [0.5, (0.8, 0.9), 1e-3, 0.25, False, True, False]
    group = cls(make_model(), *values).param_groups[0]
    assert [group[name] for name in names] == values


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("random", {"no_deprecation_warning": True}),
        ("adamw", {"foreach": True}),
        ("adamw", {"fused": True, "amsgrad": False, "maximize": False}),
    ],
)
def test_published_arguments_without_meaning_here_change_nothing(method, options):
    with user_warnings() as messages:
        opt = run(build(method, make_params(), **options), 2)
    assert messages == []
    assert_identical(snapshot(opt), snapshot(run(build(method, make_params()), 2)))


@pytest.mark.parametrize("name", ["amsgrad", "maximize"])
def test_published_arguments_that_would_change_the_result_are_refused(name):
    with pytest.raises(ValueError, match=name):
        build("adamw", make_params(), **{name: True})


@pytest.mark.parametrize(
    ("typo", "known"),
    [
        ("rnak", "rank"),
        ("update_proj_gaps", "update_proj_gap"),
        ("weight_dacay", "weight_decay"),
        ("scale_typ", "scale_type"),
    ],
)
def test_misspelt_group_key_warns_once_with_the_known_one(typo, known):
    with user_warnings() as messages:
        run(slimstep.APOLLOMini([{"params": make_params(), typo: 1}]), 2)
    (message,) = messages
    assert repr(typo) in message
    assert repr(known) in message


def test_foreign_group_keys_are_kept_without_a_warning():
    foreign = {"initial_lr": 0.1, "name": "body", "dim": 2, "max_lr": 1.0, "lr_scale": 0.5}
    with user_warnings() as messages:
        opt = run(slimstep.APOLLOMini([{"params": make_params(), **foreign}]), 2)
        opt.load_state_dict(opt.state_dict())
    assert messages == []
    assert foreign.items() <= opt.param_groups[0].items()


@pytest.mark.parametrize(
    ("shapes", "rank"), [([(40, 24)], None), ([(960,), (24,)], 4)], ids=["no-rank", "flattened"]
)
def test_projecting_nothing_warns_once_that_no_memory_is_saved(shapes, rank):
    with user_warnings() as messages:
        run(slimstep.APOLLOAdamW([{"params": make_params(shapes), "rank": rank}]), 3)
    (message,) = messages
    assert "saves no memory" in message


def test_bare_tensors_are_projected_and_warn_once_about_embeddings():
    params = make_params()
    with user_warnings() as messages:
        opt = run(slimstep.APOLLOAdamW(iter(params), rank=4), 3)
    (message,) = messages
    assert "embeddings" in message
    assert opt.projection(params[0]).shape == (24, 4)


@pytest.mark.parametrize("cls", [slimstep.AdamW, slimstep.APOLLOAdamW, slimstep.APOLLOMini])
def test_passing_a_module_warns_of_nothing(cls):
    with user_warnings() as messages:
        run(cls(make_model()), 2)
    assert messages == []
