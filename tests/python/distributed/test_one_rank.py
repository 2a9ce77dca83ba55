"""FSDP2, Radius and distributed checkpoints in a group of one, which on a GPU uses NCCL."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import slimstep
from helpers import METHODS, assert_identical, change_error, make_model, noise, state_tensors

pytestmark = pytest.mark.usefixtures("one_rank_on_device")
some_methods = pytest.mark.parametrize("method", ["mini", "sketch", "galore", "adamw8"])


def started(method, device, is_sharded=True, **sharding):
    model = make_model(device)
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh(device.type, (1,)), **sharding)
    return model, METHODS[method](model, lr=1e-2, min_8bit_size=0)


def weights(model):
    local = (it.to_local() if hasattr(it, "to_local") else it for it in model.parameters())
    return torch.cat([it.detach().flatten().cpu() for it in local])


def trained(model, opt, device, steps):
    for step in steps:
        model(noise((32, 24), step).to(device)).square().mean().backward()
        opt.step()
        opt.zero_grad()
    return weights(model)


@some_methods
def test_fsdp2_follows_the_plain_model(device, method):
    sharded, plain = (trained(*started(method, device, it), device, range(5)) for it in (1, 0))
    assert change_error(sharded, plain, weights(make_model())) < 2e-3


@some_methods
def test_a_distributed_checkpoint_resumes_with_the_same_bits(device, method, tmp_path):
    run, resumed = (started(method, device) for _ in range(2))
    trained(*run, device, range(2))
    dcp.save(dict(zip("mo", get_state_dict(*run), strict=True)), checkpoint_id=tmp_path / "saved")
    state = dict(zip("mo", get_state_dict(*resumed), strict=True))
    dcp.load(state, checkpoint_id=tmp_path / "saved")
    set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_identical(*(trained(*it, device, range(2, 5)) for it in (resumed, run)))


def test_offloaded_state_stays_on_the_cpu_when_it_is_saved(device):
    offload = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    model, opt = started("adamw", device, offload_policy=offload)
    trained(model, opt, device, range(2))
    saved = [entries["exp_avg"].to_local() for entries in opt.state_dict()["state"].values()]
    assert all(it.is_cpu for it in saved)
    assert {it.data_ptr() for it in saved} < {it.data_ptr() for it in state_tensors(opt)}


def test_radius_delivers_at_a_dense_step_what_it_held_back(device):
    def gradients(with_radius):
        model = DistributedDataParallel(make_model(device))
        opt = slimstep.AdamW(model, lr=0.0)
        if with_radius:
            slimstep.distributed.Radius(model, opt, 0.25, start_step=0, interval=3)
        for step in range(4):
            opt.zero_grad()
            model(noise((32, 24), step).to(device)).square().mean().backward()
            yield model.module[0].weight.grad.clone()
            opt.step()

    sent, true = list(gradients(True)), list(gradients(False))
    assert [int(it.count_nonzero()) for it in sent] == [960, 240, 240, 960]
    torch.testing.assert_close(sum(sent), sum(true))
