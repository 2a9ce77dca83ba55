"""What the planner learns from a rule on the meta device, beside what a real step takes."""

import pytest
import torch

import slimstep
from helpers import build, every_method, int8_layer, make_params, run, set_grads
from slimstep.cli.bench.allocations import Meter
from slimstep.cli.plan.costs import Costs

CPU = torch.device("cpu")


def predicted(method, like, **options):
    param = torch.nn.Parameter(torch.empty(like.shape, dtype=like.dtype, device="meta"))
    return Costs(build(method, [param], **options)).of(param)[1]


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("shape", [(300, 130), (130, 300), (5000,)], ids=str)
def test_state_and_workspace_are_those_of_a_real_step(method, dtype, shape):
    (param,) = make_params([shape], dtype=dtype)
    costs, report = predicted(method, param), run(build(method, [param]), 2).memory_report()
    assert (costs.state, costs.workspace) == (report.state_bytes, report.workspace_bytes)


def test_int8_weights_are_stepped_in_tiles():
    real = int8_layer((300, 130))
    outline = slimstep.quantize_weights(torch.nn.Linear(130, 300, bias=False, device="meta"))
    costs = Costs(build("galore", [outline.weight])).of(outline.weight)[1]
    assert costs.workspace == run(build("galore", [real.weight]), 2).memory_report().workspace_bytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("shape", [(1400, 512), (512, 1400)], ids=str)
@pytest.mark.parametrize("rank", [32, 128, 256])
def test_a_renewal_allocates_about_what_is_predicted(dtype, shape, rank):
    (param,) = make_params([shape], dtype=dtype)
    opt = run(build("galore", [param], rank=rank, update_proj_gap=1), 1)
    set_grads(opt, 1)
    meter = Meter()
    with meter.watching(CPU):
        opt.step()
    assert predicted("galore", param, rank=rank).renewal == pytest.approx(meter.peak_bytes, rel=0.2)
