"""Checkpoints through `torch.distributed.checkpoint`, between two ranks, three, and one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import (
    Net,
    load,
    optimizer,
    own_part,
    run_sharded,
    save,
    shard,
    train,
    weights_of,
    with_fsdp,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh

from helpers import assert_identical, change_error, every_method
from slimstep.cli.bench.allocations import Meter


@pytest.fixture(scope="module")
def meshes():
    return {size: DeviceMesh("cpu", list(range(size))) for size in (2, 3)}


def started(method, mesh=None, dtype=torch.float32, **options):
    model = with_fsdp(Net(dtype=dtype), mesh) if mesh else Net(dtype=dtype)
    return model, optimizer(method, model, min_8bit_size=0, **options)


def finished(run, mesh=None):
    return weights_of(train(*run, start=5, **own_part(mesh) if mesh else {}))


def flat(weights):
    return torch.cat([it.flatten() for it in weights.values()])


def assert_close(actual, expected, method):
    # 8-bit runs are cut anew, and round differently from there on.
    tolerance = 0.03 if method.endswith("8") else 1e-3
    assert change_error(flat(actual), flat(expected), flat(weights_of(Net()))) < tolerance


@every_method
def test_two_ranks_go_on_with_the_same_bits_and_others_to_rounding(meshes, method, folder):
    expected = [None]
    if dist.get_rank() < 2:
        pair = {"process_group": meshes[2].get_group()}
        for dtype in (torch.bfloat16, torch.float32):
            run, resumed = (started(method, meshes[2], dtype) for _ in range(2))
            train(*run, 5, **own_part(meshes[2]))
            save(*run, folder / str(dtype), **pair)
            load(*resumed, folder / str(dtype), **pair)
            expected = [finished(run, meshes[2])]
            assert_identical(finished(resumed, meshes[2]), expected[0])
    dist.broadcast_object_list(expected)
    for mesh in (meshes[3], None):
        resumed = started(method, mesh)
        load(*resumed, folder / str(torch.float32), no_dist=mesh is None)
        assert_close(finished(resumed, mesh), expected[0], method)


@every_method
def test_one_process_goes_on_sharded(meshes, method, folder):
    run = started(method)
    train(*run, 5)
    save(*run, folder)
    through_files, directly = (started(method, meshes[3]) for _ in range(2))
    for resumed in (through_files, directly):
        load(*resumed, folder)
    directly[1].load_state_dict(run[1].state_dict())
    expected = finished(run)
    for resumed in (through_files, directly):
        assert_close(finished(resumed, meshes[3]), expected, method)


@pytest.mark.parametrize("method", ["mini", "galore8"])
@pytest.mark.parametrize("option", ["full_state_dict", "flatten_optimizer_state_dict"])
def test_other_forms_of_state_dict(meshes, method, option):
    options = StateDictOptions(**{option: True})
    run, resumed = (started(method, meshes[3]) for _ in range(2))
    train(*run, 5, **own_part())
    state = get_optimizer_state_dict(*run, options=options)
    set_optimizer_state_dict(*resumed, state, options=options)
    resumed[0].load_state_dict(run[0].state_dict())
    assert_identical(finished(resumed, meshes[3]), finished(run, meshes[3]))


@pytest.mark.parametrize("method", ["sketch", "galore8"])
def test_the_optimizer_itself_can_be_given_to_save_and_load(meshes, method, folder):
    run, resumed = (started(method, meshes[3]) for _ in range(2))
    train(*run, 5, **own_part())
    train(*resumed, 1, **own_part())  # Only keys that exist are loaded.
    dcp.save(dict(zip("mo", run, strict=True)), checkpoint_id=folder)
    dcp.load(dict(zip("mo", resumed, strict=True)), checkpoint_id=folder)
    assert_identical(finished(resumed, meshes[3]), finished(run, meshes[3]))


def test_codes_that_lost_their_scales_are_refused(meshes, folder):
    saved, wider = (started("adamw", meshes[3], state_bits=bits) for bits in (8, 32))
    train(*saved, 1, **own_part())
    save(*saved, folder)
    with pytest.raises(ValueError, match="codes without their scales"):
        load(*wider, folder)


@pytest.mark.parametrize("method", ["adamw8", "sketch8"])
def test_8bit_state_is_saved_and_cut_anew_in_little_more_than_its_size(meshes, method, folder):
    def wide(mesh):
        model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000, bias=False) for _ in range(8)))
        opt = optimizer(
            method, shard(model, mesh=mesh), **{"rank": 128} if method == "sketch8" else {}
        )
        return model, run_sharded(opt, 1)

    def added_share(action, model, opt):
        meter = Meter()
        with meter.watching(torch.device("cpu")):
            action(model, opt, get_optimizer_state_dict(model, opt))
        return meter.peak_bytes / opt.memory_report().state_bytes

    def save_state(model, opt, state):
        dcp.save(state, checkpoint_id=folder, process_group=meshes[2].get_group())

    def load_state(model, opt, state):
        dcp.load(state, checkpoint_id=folder)
        set_optimizer_state_dict(model, opt, state)

    saving = added_share(save_state, *wide(meshes[2])) if dist.get_rank() < 2 else 0
    dist.barrier()
    most = torch.tensor([saving, added_share(load_state, *wide(meshes[3]))])
    dist.all_reduce(most, dist.ReduceOp.MAX)
    assert most[0] < 0.25 and most[1] < 1.25
