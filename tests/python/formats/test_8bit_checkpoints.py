"""8-bit state in a state dict: codes, and a table of scales whose shape no sharding changes."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from helpers import (
    METHODS,
    assert_identical,
    build,
    make_model,
    make_params,
    params_of,
    run,
    state_tensors,
    weights,
)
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


@pytest.mark.parametrize(
    ("shape", "most"),
    [((512, 4096), 0.05), ((512, 8), 1), ((2**17, 16), 0.25), ((2**17,), 0.5)],
    ids=str,
)
def test_the_table_beside_the_codes(shape, most):
    (saved,) = run(build("adamw8", make_params([shape])), 1).state_dict()["state"].values()
    assert saved["moment_scales"].nbytes <= most * 2 * saved["exp_avg"].nbytes


def test_saving_and_converting_leave_other_codes_entries_alone():
    opt = stepped("adamw8")
    entries = opt.state[params_of(opt)[0]]
    others = {"slow": torch.ones(3), "seen": True, "share": 0.5, "id": 2**70, "log": [1]}
    entries.update(others)
    opt.state_dict()
    run(opt, 3, start=2).param_groups[0]["state_bits"] = 32
    run(opt, 4, start=3)
    assert all(entries[key] is value for key, value in others.items())
    assert not entries.keys() & {"moment_scales", "codec", "block_cuts", "blocks_by_row"}


def test_the_optimizer_and_its_state_dict_can_be_saved_together():
    opt, file = stepped("adamw8"), io.BytesIO()
    torch.save([opt, opt.state_dict()], file)
    twin, _ = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_identical(*(weights(run(it, 4, start=2)) for it in (twin, opt)))


def test_floats_that_a_partial_load_has_cast_to_codes_are_refused(tmp_path):
    model = make_model()
    wide, narrow = (METHODS["adamw"](model, state_bits=it, min_8bit_size=0) for it in (32, 8))
    dcp.save(get_optimizer_state_dict(model, run(wide, 2)), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(model, run(narrow, 1))
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    with pytest.raises(ValueError, match="floats cast to 8-bit codes"):
        set_optimizer_state_dict(model, narrow, state)


def test_a_folder_of_a_bare_state_dict_loads_as_a_file(tmp_path):
    opt, twin = stepped("adamw8"), stepped("adamw8")
    dcp.save(opt.state_dict(), checkpoint_id=tmp_path / "folder")
    dcp_to_torch_save(tmp_path / "folder", tmp_path / "file")
    twin.state.clear()
    twin.load_state_dict(torch.load(tmp_path / "file"))
    assert_identical(*(weights(run(it, 4, start=2)) for it in (twin, opt)))


def test_an_entry_without_a_step_cannot_stop_a_load():
    first, second = (build("sketch8", make_params([(9, 8), it])) for it in [(8, 8), (7, 7)])
    params_of(first)[0].grad = torch.ones(9, 8)
    first.step()
    second.load_state_dict(first.state_dict())
    assert list(second.state) == params_of(second)[:1]
