"""Defaults and bad input of the GaLore and 8-bit classes."""

import pytest
import torch

import slimstep
from helpers import (
    assert_identical,
    build,
    make_model,
    make_params,
    run,
    saved_and_loaded,
    snapshot,
    tiny_llama,
    user_warnings,
    weights,
)

GALORE = {"rank": 128, "scale": 0.25, "update_proj_gap": 200, "proj_type": "std"}
ADAM = {"lr": 1e-3, "betas": (0.9, 0.999)}
EIGHT_BIT = {"state_bits": 8, "min_8bit_size": 4096, "eps": 1e-8, "weight_decay": 1e-2}
ADAFACTOR = {
    "lr": None,
    "eps": (1e-30, 1e-3),
    "clip_threshold": 1.0,
    "decay_rate": -0.8,
    "beta1": None,
    "weight_decay": 0.0,
    "scale_parameter": True,
    "relative_step": True,
    "warmup_init": False,
}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("GaLoreAdamW", GALORE | ADAM | {"eps": 1e-6, "weight_decay": 0.0, "correct_bias": True}),
        ("GaLoreAdamW8bit", GALORE | ADAM | EIGHT_BIT),
        ("GaLoreAdafactor", GALORE | ADAFACTOR),
        ("AdamW8bit", ADAM | EIGHT_BIT),
    ],
)
def test_defaults_are_the_published_ones(name, expected):
    group = getattr(slimstep, name)(make_model()).param_groups[0]
    assert {key: group[key] for key in expected} == expected


def test_adafactors_positional_arguments_are_in_the_published_order():
    values = [0.5, (1e-20, 1e-2), 2.0, -0.5, 0.25, 0.125, True, False, False]
    group = slimstep.GaLoreAdafactor(make_model(), *values).param_groups[0]
    assert [group[name] for name in ADAFACTOR] == values


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("GaLoreAdamW", {"proj_type": "sideways"}, ValueError),
        ("GaLoreAdamW", {"svd_method": "fast"}, ValueError),
        ("GaLoreAdamW", {"basis_bits": 8}, ValueError),
        ("GaLoreAdamW", {"rank": 0}, ValueError),
        ("GaLoreAdamW", {"lazy_renewal": "yes"}, TypeError),
        ("GaLoreAdamW", {"scale_type": "tensor"}, TypeError),
        ("GaLoreAdamW8bit", {"amsgrad": True}, ValueError),
        ("GaLoreAdamW8bit", {"percentile_clipping": 5}, ValueError),
        ("AdamW8bit", {"min_8bit_size": -1}, ValueError),
        ("GaLoreAdafactor", {"lr": 0.5, "relative_step": True}, ValueError),
        ("GaLoreAdafactor", {"relative_step": False}, ValueError),
        ("GaLoreAdafactor", {"warmup_init": True, "relative_step": False, "lr": 0.5}, ValueError),
        ("GaLoreAdafactor", {"clip_threshold": 0.0}, ValueError),
        ("GaLoreAdafactor", {"decay_rate": 0.5}, ValueError),
        ("GaLoreAdafactor", {"beta1": 1.0}, ValueError),
        ("GaLoreAdafactor", {"eps": (-1.0, 1e-3)}, ValueError),
        ("GaLoreAdafactor", {"eps": 1e-8}, TypeError),
        ("GaLoreAdafactor", {"betas": (0.9, 0.999)}, TypeError),
    ],
    ids=str,
)
def test_bad_option_is_named(name, options, error):
    with pytest.raises(error, match=next(iter(options))):
        getattr(slimstep, name)(make_model(), **options)


def test_published_8_bit_arguments_and_group_keys_change_nothing():
    published = {"optim_bits": 32, "args": None, "percentile_clipping": 100, "block_wise": True}
    groups = [{"params": make_params(), "rank": 4, "dim": 2}]
    with user_warnings() as messages:
        opt = run(slimstep.GaLoreAdamW8bit(groups, amsgrad=False, is_paged=False, **published), 2)
    assert messages == []
    plain = run(slimstep.GaLoreAdamW8bit([{"params": make_params(), "rank": 4}]), 2)
    assert_identical(snapshot(opt), snapshot(plain))


@pytest.mark.parametrize("name", ["GaLoreAdamW", "GaLoreAdamW8bit", "GaLoreAdafactor"])
def test_projecting_nothing_warns_once(name):
    with user_warnings() as messages:
        run(getattr(slimstep, name)([{"params": make_params([(40,)]), "rank": 4}]), 2)
    (message,) = messages
    assert "saves no memory" in message


@pytest.mark.parametrize(
    ("saved", "method"), [("svd", "galore"), ("galore", "svd"), ("galore", "adafactor")]
)
def test_checkpoint_of_another_method_is_refused(saved, method):
    checkpoint = saved_and_loaded(run(build(saved, make_params()), 2).state_dict())
    opt = run(build(method, make_params()), 1)
    before = snapshot(opt)
    with pytest.raises(ValueError, match=r"(?i)method|galore"):
        opt.load_state_dict(checkpoint)
    assert_identical(snapshot(opt), before)


@pytest.mark.parametrize("name", ["AdamW8bit", "GaLoreAdamW8bit"])
def test_embeddings_keep_at_least_16_bit_state(name):
    model = tiny_llama()
    opt = run(getattr(slimstep, name)(model, min_8bit_size=1), 1)
    assert opt.state[model.model.embed_tokens.weight]["exp_avg"].element_size() >= 2
    assert opt.state[model.model.layers[0].mlp.up_proj.weight]["exp_avg"].dtype == torch.int8


@pytest.mark.parametrize("zero_first", [False, True])
def test_adafactor_trains_under_transformers_adafactor_schedule(zero_first):
    optimization = pytest.importorskip("transformers.optimization")
    opt, plain = (slimstep.GaLoreAdafactor([{"params": make_params(), "rank": 4}]) for _ in "ab")
    schedule = optimization.AdafactorSchedule(opt)
    for step in range(3):
        run(opt, step + 1, step)
        run(plain, step + 1, step)
        if zero_first:
            opt.zero_grad()
        schedule.step()
    assert_identical(weights(opt), weights(plain))
    assert not weights(opt)[0].equal(make_params()[0])
    if not zero_first:
        assert schedule.get_last_lr() == [pytest.approx(1e-2 * 0.02, rel=0.1)]


def test_a_users_own_group_name_changes_nothing():
    opt = slimstep.GaLoreAdamW(
        [{"params": make_params(), "name": "experts"}, {"params": make_params(), "rank": 4}]
    )
    assert opt.param_groups[0]["rank"] is None
