"""Layouts of more ranks than can be started here, in torch's fake process group."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import slimstep


@pytest.mark.parametrize(
    ("shape", "dim", "ranks"),
    [((256, 512), 1, 16), ((256, 500), 1, 10), ((4097,), 0, 65), ((2**17, 3), 0, 200)],
    ids=str,
)
@pytest.mark.parametrize("rank", [0, -1])
def test_every_rank_can_give_its_8bit_state(shape, dim, ranks, rank):
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", store=fake.FakeStore(), rank=rank % ranks, world_size=ranks)
    try:
        # The name keeps torch from reusing what it has cached for another rank.
        mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=(f"rank {rank}",))
        ones = distribute_tensor(torch.ones(shape), mesh, [Shard(dim)], src_data_rank=None)
        param = torch.nn.Parameter(ones)
        param.grad, opt = ones.clone(), slimstep.AdamW8bit([param])
        opt.step()
        table = opt.state_dict()["state"][0]["moment_scales"].to_local()
    finally:
        dist.destroy_process_group()
    scales = opt.state[param]["moment_scales"].flatten().view(torch.uint8)
    assert scales.any() and table.flatten()[: len(scales)].equal(scales)
