"""Pipeline × FSDP2 × tensor parallelism, on eight ranks."""

import pytest
import torch
from common import (
    STEPS,
    Net,
    assert_follows_one_process,
    batch,
    loss_of,
    optimizer,
    own_part,
    run_sharded,
    sharded_and_plain,
    with_fsdp,
    with_tensor_parallelism,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard

INNERS = (44, 12)


@pytest.fixture(scope="module")
def mesh():
    return init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("stage", "data", "tensor"))


@pytest.mark.parametrize(
    ("method", "limit"),
    [
        ("slim", 0.1),
        ("random", None),
        ("sketch", None),
        ("mini", 0.1),
        ("galore", None),
        ("adamw", None),
    ],
)
def test_follows_one_process(mesh, method, limit):
    index = mesh["stage"].get_local_rank()
    model = Net(inners=INNERS)
    del model.blocks[str(1 - index)]
    setattr(model, "head" if index == 0 else "embedding", None)
    with_fsdp(with_tensor_parallelism(model, mesh["tensor"]), mesh["data"])
    opt = optimizer(method, model, max_grad_norm=limit)
    opt.share_grad_norm(mesh["stage"].get_group())
    stage = PipelineStage(model, index, 2, torch.device("cpu"), group=mesh["stage"].get_group())
    schedule = ScheduleGPipe(stage, 2, loss_fn=loss_of)
    for step in range(STEPS):
        inputs, targets = batch(step, **own_part(mesh["data"]))
        schedule.step(inputs) if index == 0 else schedule.step(target=targets)
        opt.step()
        opt.zero_grad()
    assert_follows_one_process(model, method, max_grad_norm=limit, inners=INNERS)


def test_shards_whose_8bit_state_could_not_be_saved_are_refused_at_the_first_step():
    mesh = init_device_mesh("cpu", (8,))
    opt, _, _ = sharded_and_plain("adamw8", [(6, 40), (1, 40)], mesh, [Shard(1)], min_8bit_size=0)
    with pytest.raises(
        ValueError, match=r"parameter 1 has shards as small as \[1, 5\].*state_bits"
    ):
        run_sharded(opt, 1)
    assert not opt.state
