"""Other packages' settings take effect or raise, and other libraries' types become plain."""

import collections
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch

import slimstep
from helpers import assert_identical, make_params, run, saved_and_loaded, snapshot

SHAPES = [(128, 64)]


def stepped(cls, keys=None, steps=1, **keywords):
    return run(cls([{"params": make_params(SHAPES), **(keys or {})}], **keywords), steps)


@pytest.mark.parametrize(
    ("cls", "keys", "keywords", "dtype"),
    [
        (slimstep.AdamW, {}, {"optim_bits": 8}, torch.int8),
        (slimstep.SCSAdamW, {"optim_bits": 16}, {}, torch.bfloat16),
        (slimstep.AdamW8bit, {"optim_bits": 32}, {}, torch.float32),
        (slimstep.AdamW8bit, {}, {"optim_bits": 32}, torch.int8),  # As in bitsandbytes.
    ],
)
def test_optim_bits_sets_the_states_width(cls, keys, keywords, dtype):
    (state,) = stepped(cls, keys, **keywords).state.values()
    assert state["exp_avg"].dtype == dtype


Q_GALORE = {"quant": True, "quant_n_bit": 4, "quant_group_size": 256}
Q_GALORE |= {"cos_threshold": 0.4, "gamma_proj": 2, "queue_size": 5}


@pytest.mark.parametrize(
    ("changes", "basis_bits", "lazy_renewal"),
    [
        ({}, 4, True),
        ({"quant": False, "quant_group_size": -1}, None, True),
        ({"quant_n_bit": 16}, 16, True),
        ({"gamma_proj": 1, "queue_size": 9}, 4, False),
    ],
)
@pytest.mark.parametrize("cls", [slimstep.GaLoreAdamW8bit, slimstep.QGaLoreAdamW8bit])
def test_q_galores_keys_take_effect(cls, changes, basis_bits, lazy_renewal):
    theirs = stepped(cls, Q_GALORE | changes, rank=4)
    ours = stepped(cls, rank=4, basis_bits=basis_bits, lazy_renewal=lazy_renewal)
    assert theirs.state_dict()["param_groups"] == ours.state_dict()["param_groups"]


@pytest.mark.parametrize(
    "keys",
    [
        {"optim_bits": 4},
        {"optim_bits": 8, "state_bits": 32},
        {"quant_n_bit": 8},
        {"quant_group_size": 128},
        {"cos_threshold": 0.5},
        {"gamma_proj": 3},
        {"queue_size": 10},
    ],
    ids=str,
)
def test_a_value_that_we_lack_raises(keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        stepped(slimstep.GaLoreAdamW, keys, rank=4)


def test_an_optimizer_without_a_basis_does_not_swallow_q_galores_keys():
    assert stepped(slimstep.AdamW, {"quant": "mine"}).param_groups[0]["quant"] == "mine"
    with pytest.raises(TypeError, match="quant"):
        stepped(slimstep.AdamW, quant=True)


def test_such_keys_in_a_checkpoint_change_nothing():
    opt = stepped(slimstep.GaLoreAdamW, rank=4)
    saved = opt.state_dict()
    saved["param_groups"][0] |= {"optim_bits": 8, "cos_threshold": 0.9}
    opt.load_state_dict(saved)
    assert_identical(
        snapshot(run(opt, 2, 1)), snapshot(stepped(slimstep.GaLoreAdamW, steps=2, rank=4))
    )


def test_paging_runs_unpaged_and_says_so_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        paged = stepped(slimstep.AdamW8bit, {"is_paged": True}, steps=2, is_paged=True)
    assert ["unpaged" in str(it.message) for it in caught] == [True]
    assert_identical(snapshot(paged), snapshot(stepped(slimstep.AdamW8bit, steps=2)))


@pytest.mark.parametrize("rate", [0.0, 0.01])
def test_a_rate_that_adafactor_would_ignore_raises_before_it_moves(rate):
    with pytest.raises(ValueError, match="relative_step=False"):
        stepped(slimstep.GaLoreAdafactor, {"lr": rate}, steps=0, rank=4)
    opt = stepped(slimstep.GaLoreAdafactor, rank=4)
    opt.param_groups[0]["lr"] = rate
    before = snapshot(opt)
    with pytest.raises(ValueError, match="relative_step=False"):
        opt.step()
    assert_identical(snapshot(opt), before)


def test_options_of_any_number_or_sequence_type_are_saved_as_plain_values():
    odd = {"lr": Fraction(1, 100), "betas": collections.UserList([np.float32(0.5), 0.75])}
    opt = stepped(slimstep.APOLLOAdamW, {"rank": np.int64(4), "proj": np.str_("sketch")}, **odd)
    later = {"betas": np.array([0.5, 0.75]), "eps": np.float64(0.25), "ends": range(2)}
    opt.param_groups[0] |= later
    (group,) = saved_and_loaded(opt.state_dict())["param_groups"]
    expected = {"lr": 0.01, "rank": 4, "proj": "sketch", "eps": 0.25, "ends": (0, 1)}
    assert {key: (group[key], type(group[key])) for key in expected} == {
        key: (value, type(value)) for key, value in expected.items()
    }
    assert tuple(group["betas"]) == opt.defaults["betas"] == (0.5, 0.75)
