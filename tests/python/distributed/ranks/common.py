"""A small model and its data, and comparisons between ranks and with one process."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from helpers import METHODS, assert_identical, change_error, noise, params_of, run

STEPS = 10
EXACT = [name for name in METHODS if not name.endswith("8")]
every_exact_method = pytest.mark.parametrize("method", EXACT)


class Block(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """A pipeline stage is this with the other stages' parts removed."""

    def __init__(self, width=20, inners=(44, 2), dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(13, width)
        self.blocks = nn.ModuleDict({str(i): Block(width, n) for i, n in enumerate(inners)})
        self.head = nn.Linear(width, 13)
        self.to(dtype)

    def forward(self, x):
        x = self.embedding(x) if self.embedding is not None else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(x) if self.head is not None else x


def batch(step, part=0, parts=1):
    tokens = torch.randint(13, (2, 48), generator=torch.Generator().manual_seed(step))
    tokens[1, ::2] = (5 * tokens[0, ::2] + 1) % 13
    return tuple(tokens.chunk(parts, dim=1)[part])


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.float(), targets)


def optimizer(method, model, **options):
    return METHODS[method](model, **{"lr": 1e-2, "weight_decay": 0.1, **options})


def train(model, opt, steps=STEPS, start=0, part=0, parts=1):
    for step in range(start, steps):
        inputs, targets = batch(step, part, parts)
        loss_of(model(inputs), targets).backward()
        opt.step()
        opt.zero_grad()
    return model


def own_part(mesh=None):
    if mesh is None:
        return {"part": dist.get_rank(), "parts": dist.get_world_size()}
    return {"part": mesh.get_local_rank(), "parts": mesh.size()}


def shard(*modules, mesh):
    for module in modules:
        # Asked for an average, torch 2.8's gloo returns the sum.
        fully_shard(module, mesh=mesh).set_force_sum_reduction_for_comms(True)
    return modules[-1]


def with_fsdp(model, mesh):
    return shard(*model.blocks.values(), model, mesh=mesh)


def with_tensor_parallelism(model, mesh):
    for block in model.blocks.values():
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights_of(model):
    return {name: whole(p) for name, p in getattr(model, "module", model).named_parameters()}


def assert_follows_one_process(model, method, tolerance=2e-3, max_grad_norm=None, **shape):
    alone = Net(**shape)
    start = weights_of(alone)
    expected = weights_of(train(alone, optimizer(method, alone, max_grad_norm=max_grad_norm)))
    for name, actual in weights_of(model).items():
        assert change_error(actual, expected[name], start[name]) < tolerance, name


def assert_same_on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    for other in values:
        assert_identical(other, value)


def distributed(tensor, mesh, placements):
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


def run_sharded(opt, steps, start=0, spoil=lambda step, gradient: None):
    """`helpers.run` for `DTensor`s."""
    for step in range(start, steps):
        for index, p in enumerate(params_of(opt)):
            gradient = ((1 + step % 3) * noise(p.shape, 1000 * (step + 1) + index)).to(p.dtype)
            spoil(step, gradient)
            sharded = isinstance(p, DTensor)
            p.grad = distributed(gradient, p.device_mesh, p.placements) if sharded else gradient
        opt.step()
    return opt


def sharded_and_plain(method, shapes, mesh, placements, dtype=torch.float32, **options):
    starts = [0.02 * noise(shape, seed).to(dtype) for seed, shape in enumerate(shapes)]
    sharded = [nn.Parameter(distributed(it.clone(), mesh, placements)) for it in starts]
    plain = [nn.Parameter(it.clone()) for it in starts]
    return *(optimizer(method, [{"params": it}], **options) for it in (sharded, plain)), starts


def assert_same_changes(sharded, plain, starts, tolerance=2e-4):
    for ours, theirs, start in zip(params_of(sharded), params_of(plain), starts, strict=True):
        assert change_error(whole(ours), theirs.detach(), start) < tolerance, tuple(start.shape)


def assert_steps_and_reloads(method, shapes, mesh, placements, **options):
    """Also goes on from a state dict made whole, which shows that its `DTensor`s are true."""
    sharded, plain, starts = sharded_and_plain(method, shapes, mesh, placements, **options)
    assert_same_changes(run_sharded(sharded, 5), run(plain, 5), starts)
    saved = sharded.state_dict()
    sharded.load_state_dict(plain.state_dict())
    plain.load_state_dict(torch.utils._pytree.tree_map_only(DTensor, whole, saved))
    assert_same_changes(run_sharded(sharded, STEPS, 5), run(plain, STEPS, 5), starts)


def assert_missing_shards_count_as_zeros(method, mesh, placements):
    """Each rank in turn lacks each gradient, the last rank all of them, and all ranks one."""
    sharded, plain, starts = sharded_and_plain(method, [(40, 25), (17, 53)] * 2, mesh, placements)
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    for step in range(5):
        for index, (p, q) in enumerate(zip(params_of(sharded), params_of(plain), strict=True)):
            gradient = distributed(noise(p.shape, 10 * step + index + 50), mesh, placements)
            is_lacking = rank in (last, (step + index) % last)
            gradient.to_local().mul_(not is_lacking)
            q.grad, p.grad = whole(gradient), None if is_lacking else gradient
            if index == step:
                p.grad = q.grad = None
        sharded.step(), plain.step()
    assert_same_changes(sharded, plain, starts, 2e-3)


@contextmanager
def all_reduces():
    """Yields a list that gets the size in bytes of each all-reduce."""
    sizes, real = [], dist.all_reduce

    def counted(tensor, *args, **keywords):
        sizes.append(tensor.nbytes)
        return real(tensor, *args, **keywords)

    with mock.patch.object(dist, "all_reduce", counted):
        yield sizes


def save(model, opt, folder, **how):
    weights, state = get_state_dict(model, opt)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder, **how)


def load(model, opt, folder, **how):
    weights, state = get_state_dict(model, opt)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder, **how)
    set_state_dict(model, opt, model_state_dict=weights, optim_state_dict=state)
