"""DDP and `ZeroRedundancyOptimizer`, on two ranks."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from common import (
    Net,
    assert_follows_one_process,
    assert_same_on_all_ranks,
    every_exact_method,
    optimizer,
    own_part,
    train,
    weights_of,
)
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import slimstep
from helpers import METHODS, assert_identical, every_method, noise, run, saved_and_loaded

pytestmark = pytest.mark.usefixtures("late_flags")


def zero(method, model, **options):
    preset = METHODS[method]
    options = {"lr": 1e-2, "weight_decay": 0.1, **getattr(preset, "keywords", {}), **options}
    cls = getattr(preset, "func", preset)
    return ZeroRedundancyOptimizer(slimstep.param_groups(model), cls, **options)


@every_exact_method
@pytest.mark.parametrize("build", [optimizer, zero])
def test_follows_one_process(method, build):
    model = DistributedDataParallel(Net())
    train(model, build(method, model), **own_part())
    assert_follows_one_process(model, method)


@every_method
def test_replicas_keep_the_same_bits_with_stochastic_rounding(method):
    model = DistributedDataParallel(Net(dtype=torch.bfloat16))
    torch.manual_seed(dist.get_rank())
    train(model, optimizer(method, model, min_8bit_size=0), **own_part())
    assert_same_on_all_ranks(weights_of(model))


@every_method
def test_zero_resumes_with_the_same_bits(method):
    def started():
        model = DistributedDataParallel(Net(dtype=torch.bfloat16))
        return model, zero(method, model, min_8bit_size=0)

    model, opt = started()
    train(model, opt, 5, **own_part())
    opt.consolidate_state_dict()
    saved = [(model.state_dict(), opt.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    resumed = started()
    for part, state in zip(resumed, saved_and_loaded(saved[0]), strict=True):
        part.load_state_dict(state)
    ends = [weights_of(train(*it, start=5, **own_part())) for it in (resumed, (model, opt))]
    assert_identical(*ends)


@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_replicas_reach_the_limit_of_skips_together_though_only_one_saves(late_flags):
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    opt, steps = optimizer("mini", model, max_consecutive_skips=3), 0
    with pytest.raises(RuntimeError, match="max_consecutive_skips"):
        while (steps := steps + 1) < 9:
            (model(torch.ones(4)).sum() * torch.nan).backward()
            opt.step()
            if dist.get_rank() == 0:
                opt.state_dict()
    assert steps == 3 + late_flags


def test_ranks_agree_on_a_count_from_all_of_their_micro_batches():
    model = DistributedDataParallel(torch.nn.Linear(4000, 1, bias=False))
    sampler = slimstep.AdaptiveSampler(model, theta=1)
    for step in range(30):
        count = sampler.next_count()
        assert_same_on_all_ranks(count)
        for index in range(count):
            gradient = 1 + 19**0.5 * noise(4000, 1000 * step + 2 * index + dist.get_rank())
            with model.no_sync() if index < count - 1 else contextlib.nullcontext():
                (model(gradient).sum() / count).backward()
            sampler.observe()
        model.zero_grad()
    assert sampler.critical_count == pytest.approx(19, rel=0.05)
    assert sampler.next_count() == 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_refused_with_what_does_work(use_orig_params):
    cpu = torch.device("cpu")
    model = FullyShardedDataParallel(Net(), use_orig_params=use_orig_params, device_id=cpu)
    with pytest.raises(ValueError, match="flattened.*FSDP2"):
        optimizer("mini", model)


def test_removing_a_group_is_not_taken_for_flattening():
    layer = torch.nn.Linear(3, 3)
    opt = optimizer("adamw", [{"params": [layer.weight]}, {"params": [layer.bias]}])
    del opt.param_groups[0]
    assert list(run(opt, 1).state) == [layer.bias]


def test_a_group_that_is_flattened_later_is_refused():
    """DeepSpeed's ZeRO does this to the optimizer that it is given."""
    opt = optimizer("mini", Net())
    group = opt.param_groups[0]
    group["params"] = [torch.nn.utils.parameters_to_vector(group["params"]).detach()]
    with pytest.raises(ValueError, match="flattened.*ZeroRedundancyOptimizer"):
        opt.step()
