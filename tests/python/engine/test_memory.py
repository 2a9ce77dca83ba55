"""What a step allocates, and what `memory_report` says about the state."""

import json

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import slimstep
from helpers import (
    METHODS,
    SHAPES,
    build,
    every_dtype,
    every_method,
    make_model,
    make_params,
    params_of,
    run,
    state_tensors,
)


def largest_allocation(action, tmp_path):
    """The most bytes that `action` asks of torch's allocators at once, on any device."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    trace = tmp_path / "trace.json"
    profiler.export_chrome_trace(str(trace))
    events = json.loads(trace.read_text())["traceEvents"]
    return max((e["args"]["Bytes"] for e in events if e.get("name") == "[memory]"), default=0)


def test_profiler_sees_a_temporary(device, tmp_path):
    weight = torch.ones(256, 256, device=device)
    assert largest_allocation(lambda: (weight * 2).sum(), tmp_path) >= weight.nbytes


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_step_allocates_nothing_of_a_weights_size(device, method, dtype, tmp_path):
    # Narrow matrices keep the first step's SVD cheap.
    params = make_params([(16_384, 256), (256, 16_384)], device, dtype)
    for p in params:
        p.grad = p.detach().clone()
    opt = build(method, params)
    opt.step()
    assert largest_allocation(opt.step, tmp_path) < params[0].nbytes / 2
    assert opt.memory_report().workspace_bytes < params[0].nbytes / 2


@pytest.mark.parametrize("method", ["mini", "random", "sketch"])
@pytest.mark.parametrize("shape", [(300, 200), (200, 300)], ids=str)
def test_generated_projection_is_not_stored(method, shape):
    (p,) = make_params([shape])
    opt = run(build(method, [p]), 1)
    rank = opt.param_groups[0]["rank"]
    assert opt.state[p]["exp_avg"].shape == opt.state[p]["exp_avg_sq"].shape == (300, rank)
    assert opt.memory_report().state_bytes <= 2 * 300 * rank * 4 + 64


@every_method
@every_dtype
def test_report_gives_the_bytes_held_and_foresees_them(device, method, dtype):
    opt = build(method, make_params([*SHAPES, (1100, 9), (5000,)], device, dtype))
    opt.add_param_group({"params": make_params([(3, 20, 9)], device, dtype), "stacked": True})
    foreseen = opt.memory_report()
    assert not opt.state
    report = run(opt, 4).memory_report()

    held = sum(tensor.untyped_storage().nbytes() for tensor in state_tensors(opt))
    assert foreseen.state_bytes == report.state_bytes == held
    assert report.adamw_bytes == 2 * sum(p.nbytes for p in params_of(opt))
    assert sum(group.state_bytes for group in report.groups) == report.state_bytes
    assert sum(group.adamw_bytes for group in report.groups) == report.adamw_bytes


def test_report_describes_each_group():
    matrices, vectors = run(METHODS["random"](make_model()), 1).memory_report().groups
    assert (matrices.name, matrices.tensors, matrices.rank) == ("matrices", 2, 4)
    assert (vectors.name, vectors.tensors, vectors.rank) == ("vectors", 2, None)
    assert (matrices.parameters, vectors.parameters) == (24 * 40 + 40 * 16, 40 + 16)
    assert matrices.projected and not vectors.projected
    assert matrices.state_bytes < matrices.adamw_bytes / 4


def test_report_prints_as_a_table():
    lines = str(slimstep.APOLLOMini(make_model()).memory_report()).splitlines()
    for word in ("AdamW", "matrices", "vectors"):
        assert any(word in line for line in lines), word
    assert len(lines) >= 3


def test_report_sizes_a_model_that_holds_no_memory():
    expected = slimstep.APOLLOMini(make_model()).memory_report().state_bytes
    assert slimstep.APOLLOMini(make_model("meta")).memory_report().state_bytes == expected
