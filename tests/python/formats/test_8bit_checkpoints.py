"""8-bit state in a state dict: codes, and a table of scales whose shape no sharding changes."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from helpers import METHODS, assert_identical, build, make_model, make_params, run, state_tensors
from slimstep.cli.bench.allocations import Meter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
every_8bit_method = pytest.mark.parametrize("method", [it for it in METHODS if it.endswith("8")])


def stepped(method, steps=2):
    return run(build(method, make_params(), min_8bit_size=0), steps)


@every_8bit_method
def test_whoever_asks_gets_the_same_form(method):
    model = make_model()
    opt = run(METHODS[method](model, min_8bit_size=0), 2)
    own = opt.state_dict()["state"].values()
    assert {it["exp_avg"].dtype for it in own} == {torch.int8}
    assert_identical(list(get_optimizer_state_dict(model, opt)["state"].values()), list(own))


@every_8bit_method
def test_saving_and_loading_add_little_to_the_state(device, method, tmp_path):
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8))).to(device)
    options = {"rank": 64} if "rank" in getattr(METHODS[method], "keywords", {}) else {}
    opt = run(METHODS[method](model, **options), 1)
    meter = Meter()
    with meter.watching(device):
        dcp.save(get_optimizer_state_dict(model, opt), checkpoint_id=tmp_path)
        state = get_optimizer_state_dict(model, opt)
        dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, opt, state)
    assert meter.peak_bytes < 0.35 * opt.memory_report().state_bytes


@every_8bit_method
def test_a_state_dict_that_outlives_a_step_has_codes_and_scales_of_one_step(method):
    opt = stepped(method)
    held, _ = opt.state_dict(), opt.state_dict()
    later = copy.deepcopy(run(opt, 3, start=2).state_dict())
    for key in ("exp_avg", "moment_scales"):
        assert_identical(*([it[key] for it in d["state"].values()] for d in (held, later)))


def test_the_table_is_given_back_once_nothing_holds_it():
    opt = stepped("sketch8")
    opt.state_dict()
    for tensor in state_tensors(run(opt, 3, start=2)):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@every_8bit_method
def test_stored_state_that_a_wrapper_puts_straight_into_the_optimizer_goes_on(method):
    opt, twin = stepped(method), stepped(method)
    saved = copy.deepcopy(twin.state_dict()["state"])
    twin.state.update(zip(twin.param_groups[0]["params"], saved.values(), strict=True))
    assert_identical(*(run(it, 4, start=2).state_dict()["state"] for it in (twin, opt)))


@pytest.mark.parametrize(
    ("key", "value"), [("block_cuts", 7), ("block_cuts", 29), ("block_cuts", 999_991), ("codec", 9)]
)
def test_damaged_numbers_are_refused(key, value):
    opt = stepped("adamw8")
    saved = copy.deepcopy(opt.state_dict())
    saved["state"][1][key] = value
    with pytest.raises(ValueError, match=key):
        opt.load_state_dict(saved)
