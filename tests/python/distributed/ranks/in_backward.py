"""Stepping in backward on two ranks."""

import ctypes
import gc

import pytest
import torch
from common import (
    Net,
    batch,
    every_exact_method,
    load,
    loss_of,
    optimizer,
    own_part,
    save,
    shard,
    weights_of,
    with_fsdp,
    with_tensor_parallelism,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import slimstep
from helpers import assert_identical, change_error


@pytest.fixture(scope="module")
def mesh():
    return init_device_mesh("cpu", (2,))


def train(model, opt, passes, windows=range(7), syncs=lambda is_last: None, **part):
    for window in windows:
        for index in range(passes):
            syncs(index == passes - 1)
            inputs, targets = batch(window * passes + index, **part)
            loss_of(model(inputs), targets).backward()
        opt.step()
        opt.zero_grad()
    return weights_of(model)


def assert_same_changes(actual, expected):
    for name, start in weights_of(Net()).items():
        assert change_error(actual[name], expected[name], start) < 2e-3, name


@every_exact_method
@pytest.mark.parametrize("passes", [1, 3])
def test_fsdp2_gives_the_ordinary_loops_weights(mesh, method, passes):
    model, ordinary = with_fsdp(Net(), mesh), with_fsdp(Net(), mesh)
    opt = optimizer(method, model)
    opt.step_in_backward(passes)
    expected = train(ordinary, optimizer(method, ordinary), passes, **own_part())
    assert_same_changes(train(model, opt, passes, **own_part()), expected)


@pytest.mark.parametrize("method", ["slim", "mini", "galore"])
@pytest.mark.parametrize("holds", [True, False])
@pytest.mark.parametrize("splits", [with_fsdp, with_tensor_parallelism], ids=["fsdp", "tp"])
def test_follows_one_process_in_the_same_mode(mesh, method, holds, splits):
    model, alone = splits(Net(), mesh), Net()
    opts = [optimizer(method, it) for it in (model, alone)]
    for opt in opts:
        opt.step_in_backward(2, hold_gradients=holds)
    actual = train(model, opts[0], 2, **own_part() if splits is with_fsdp else {})
    assert_same_changes(actual, train(alone, opts[1], 2))
    assert opts[0].grad_norm == pytest.approx(opts[1].grad_norm, rel=1e-3)


def test_passes_that_do_not_sync_are_accumulated_by_fsdp2(mesh):
    model, ordinary = with_fsdp(Net(), mesh), with_fsdp(Net(), mesh)
    opt = optimizer("slim", model)
    opt.step_in_backward(3)
    actual = train(model, opt, 3, syncs=model.set_requires_gradient_sync, **own_part())
    assert_same_changes(actual, train(ordinary, optimizer("slim", ordinary), 3, **own_part()))


def test_passes_that_do_not_sync_raise_where_each_should_step(mesh):
    model = with_fsdp(Net(), mesh)
    opt = optimizer("slim", model)
    opt.step_in_backward(3, hold_gradients=False)
    with pytest.raises(RuntimeError, match="must sync every pass"):
        train(model, opt, 3, syncs=model.set_requires_gradient_sync, **own_part())


def test_a_loop_that_clips_raises(mesh):
    model = with_fsdp(Net(), mesh)
    opt = optimizer("slim", model)
    opt.step_in_backward()
    inputs, targets = batch(0, **own_part())
    loss_of(model(inputs), targets).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="approx_max_grad_norm"):
        opt.step()


@pytest.mark.parametrize("ending", ["nothing", "optimizer", "model"])
def test_step_may_be_left_out(mesh, ending):
    model, other = with_fsdp(Net(), mesh), with_fsdp(Net(), mesh)
    opt, expected = optimizer("slim", model), optimizer("slim", other)
    opt.step_in_backward(), expected.step_in_backward()
    for step in range(3):
        inputs, targets = batch(step, **own_part())
        loss_of(model(inputs), targets).backward()
        if ending != "nothing":
            (opt if ending == "optimizer" else model).zero_grad(set_to_none=False)
    assert_identical(weights_of(model), train(other, expected, 1, range(3), **own_part()))


@pytest.mark.parametrize("method", ["slim", "galore"])
def test_resumes_with_the_same_bits_while_clipping(mesh, method, folder):
    runs = [(it, optimizer(method, it)) for it in (with_fsdp(Net(), mesh) for _ in range(2))]
    for _, opt in runs:
        opt.step_in_backward(2, 0.1, hold_gradients=False)
    train(*runs[0], 2, range(4), **own_part())
    save(*runs[0], folder)
    load(*runs[1], folder)
    assert_identical(*(train(*run, 2, range(4, 8), **own_part()) for run in runs))


class MallocCounts(ctypes.Structure):
    _fields_ = [("values", ctypes.c_size_t * 10)]


def bytes_in_use():
    """By glibc's count. torch's profiler misses what gloo's threads free, which varies by run."""
    counts = ctypes.CFUNCTYPE(MallocCounts)(("mallinfo2", ctypes.CDLL(None)))().values
    return counts[4] + counts[7]  # Mapped by themselves, and in the heaps.


@pytest.mark.parametrize("passes", [1, 2])
def test_a_ranks_peak_falls_by_two_thirds_of_its_gradients(mesh, passes):
    def peak(in_backward):
        layers = [nn.Linear(256, 256, bias=False) for _ in range(32)]
        model = shard(*layers, nn.Sequential(*layers), mesh=mesh)
        opt = slimstep.Slim(model)
        if in_backward:
            opt.step_in_backward(passes, hold_gradients=False)
        seen = []

        def look(*_):
            seen.append(bytes_in_use())

        for layer in layers:
            layer.register_forward_hook(lambda _, __, out: out.register_hook(look) and None)

        def step():
            for _ in range(passes):
                model(torch.ones(2, 256)).sum().backward()
                look()
            opt.step()
            opt.zero_grad()

        step()
        gc.collect()
        seen[:] = [bytes_in_use()]
        step()
        return max(seen) - seen[0]

    assert peak(False) - peak(True) > 2 / 3 * (32 * 256 * 256 * 4 / 2)
