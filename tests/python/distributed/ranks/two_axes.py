"""Meshes of 2 × 2 ranks."""

import pytest
import torch
from common import (
    Net,
    assert_follows_one_process,
    assert_missing_shards_count_as_zeros,
    assert_same_on_all_ranks,
    assert_steps_and_reloads,
    every_exact_method,
    load,
    optimizer,
    own_part,
    run_sharded,
    save,
    sharded_and_plain,
    train,
    weights_of,
    whole,
    with_fsdp,
    with_tensor_parallelism,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from helpers import assert_identical, params_of
from slimstep import _reference as reference


@pytest.fixture(scope="module")
def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


@every_exact_method
@pytest.mark.parametrize("dims", [(0, 1), (1, 0), (0, 0)], ids=str)
def test_matrices_cut_twice(mesh, method, dims):
    assert_steps_and_reloads(method, [(41, 25), (17, 53), (1, 9)], mesh, list(map(Shard, dims)))


@pytest.mark.parametrize("method", ["slim", "mini", "galore", "adafactor"])
def test_stacks_cut_by_expert_and_by_row(mesh, method):
    shapes = [(3, 21, 10), (1, 10, 21)]
    assert_steps_and_reloads(
        method, shapes, mesh, [Shard(0), Shard(1)], stacked=True, max_grad_norm=40.0
    )


@every_exact_method
def test_hybrid_sharding_keeps_its_replicas_equal(mesh, method):
    model = with_fsdp(Net(), mesh)
    train(model, optimizer(method, model), **own_part())
    assert_follows_one_process(model, method)
    assert_same_on_all_ranks(weights_of(model))


@every_exact_method
def test_fsdp2_over_tensor_parallelism_goes_on_under_fsdp2_alone(mesh, method, folder):
    inners = (46, 6)  # Uneven at the second cut.
    model = with_fsdp(with_tensor_parallelism(Net(inners=inners), mesh["tensor"]), mesh["data"])
    opt = optimizer(method, model)
    train(model, opt, 5, **own_part(mesh["data"]))
    save(model, opt, folder)

    model = with_fsdp(Net(inners=inners), mesh)
    opt = optimizer(method, model)
    load(model, opt, folder)
    train(model, opt, start=5, **own_part())
    assert_follows_one_process(model, method, inners=inners)


@pytest.mark.parametrize("method", ["adamw", "mini", "galore"])
def test_a_shard_without_a_gradient_counts_as_zeros(mesh, method):
    assert_missing_shards_count_as_zeros(method, mesh, [Shard(0), Shard(1)])


CUTS = [[Shard(0), Shard(1)], [Shard(1), Shard(1)], [Shard(0), Shard(0)], [Replicate(), Shard(1)]]


def moments(opt, param):
    """This rank's, decoded apart from the kernels."""
    return [reference.exact_moment(opt.state[param], key) for key in ("exp_avg", "exp_avg_sq")]


@pytest.mark.parametrize("before", CUTS, ids=str)
@pytest.mark.parametrize("method", ["adamw8", "sketch8"])
def test_8bit_state_keeps_its_values_under_any_other_cut(mesh, method, before):
    def pair(placements, bits):
        shapes = [(37, 301), (530, 27), (3, 41, 90), (5, 12, 11)]
        options = {"min_8bit_size": 0} | ({"stacked": True} if method == "sketch8" else {})
        runs = sharded_and_plain(method[:-1], shapes, mesh, placements, state_bits=bits, **options)
        return runs[:2]

    def made_whole(opt):
        return torch.utils._pytree.tree_map_only(DTensor, whole, opt.state_dict())

    source, floats = run_sharded(pair(before, 8)[0], 3), pair(before, 32)[0]
    floats.load_state_dict(source.state_dict())
    for p, q in zip(params_of(source), params_of(floats), strict=True):
        if p.to_local().numel() > 0:
            torch.testing.assert_close(moments(floats, q), moments(source, p), rtol=1e-6, atol=0)
    # Decoding first, where the blocks were made, must give what cutting the codes anew gives.
    for after in CUTS:
        for direct, decoded in zip(pair(after, 8), pair(after, 8), strict=True):
            direct.load_state_dict(made_whole(source))
            decoded.load_state_dict(made_whole(floats))
            assert_identical(made_whole(direct)["state"], made_whole(decoded)["state"])
