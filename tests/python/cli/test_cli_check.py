"""`slimstep check`: it passes here, reaches every kernel, and notices a wrong result."""

import json
import types

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import slimstep
from slimstep import _C, _temporal
from slimstep._int8 import Int8Weight
from slimstep._optim.base import Optimizer
from slimstep.cli.check import main as check
from slimstep.cli.check import step_cases
from slimstep.cli.check.comparison import Case, Mismatch

CASES = {case.name: case for case in check.all_cases()}
CPU = torch.device("cpu")
MINI = "apollo-mini, bf16 weights, 16-bit state"


@pytest.fixture
def only(monkeypatch):
    return lambda *cases: monkeypatch.setattr(check, "all_cases", lambda: list(cases))


@pytest.fixture
def spoil(monkeypatch):
    """Has `damage(first argument, result)` follow each call of a method, like a wrong kernel."""

    def spoil(owner, name, damage):
        right = getattr(owner, name)

        def wrong(self, *args, **kwargs):
            result = right(self, *args, **kwargs)
            with torch.no_grad():
                damage(self, result)
            return result

        monkeypatch.setattr(owner, name, wrong)

    return spoil


@pytest.fixture
def after_steps(request):
    def after_steps(damage):
        def hook(optimizer, args, kwargs):
            param = optimizer.param_groups[0]["params"][0]
            damage(param.detach(), optimizer.state[param])

        request.addfinalizer(register_optimizer_step_post_hook(hook).remove)

    return after_steps


def last(tensor):
    return tensor.view(-1)[-1:]


def test_every_kernel_runs_and_matches_on_every_instruction_set(command):
    status, out, _ = command("check --json")
    result = json.loads(out)
    assert [failure for it in result["results"] for failure in it["failures"]] == []
    assert (status, result["passed"], result["torch"]) == (0, True, torch.__version__)
    on_cpu = [it for it in result["results"] if it["device"] == "cpu"]
    assert [it["kernels"] for it in on_cpu] == _C.cpu_kernel_sets()
    assert all(it["kernels_not_run"] == [] and it["cases"] == len(CASES) for it in on_cpu)


def test_the_report_describes_the_installation_and_what_no_case_reached(command, only):
    only(CASES[MINI])
    status, out, _ = command("check")
    assert (status, out.splitlines()[-1]) == (0, "Passed.")
    for part in (slimstep.__version__, torch.__version__, _C.build_details()["compiler"]):
        assert part in out
    assert "SLIMSTEP_CPU" in out and "threads" in out and "no case reached: adafactor" in out


def test_one_wrong_element_fails_with_its_case_device_and_size(command, only, after_steps):
    only(CASES[MINI], CASES["Radius's packing, fp32 gradients"])
    after_steps(lambda param, state: last(param).add_(0.25))
    status, out, _ = command("check")
    assert (status, out.splitlines()[-1]) == (1, "FAILED")
    assert "cpu, baseline kernels: 1 of 2 cases FAIL" in out
    assert f"{MINI}: the weight of 277x37 after step 1 at [276, 36] is off by 0.2" in out
    (failure,) = json.loads(command("check --json")[1])["results"][0]["failures"]
    assert failure["error"] == pytest.approx(0.25, abs=0.01) and failure["allowed"] < 0.01


def test_a_nan_is_a_mismatch_that_json_can_hold(command, only, after_steps):
    only(CASES[MINI])
    after_steps(lambda param, state: last(param).fill_(torch.nan))
    status, out, _ = command("check --json")
    (failure,) = json.loads(out)["results"][0]["failures"]
    assert (status, failure["error"]) == (1, None) and "off by nan" in failure["message"]


@pytest.mark.parametrize("method", step_cases.METHODS)
def test_a_step_that_is_a_few_percent_too_long_is_caught_in_each_format(method, spoil):
    def lengthen(_, optimizer):
        optimizer.param_groups[0]["lr"] *= 1.05

    spoil(step_cases.Method, "build", lengthen)
    names = [name for name in CASES if name.startswith(f"{method}, ") and name.endswith("state")]
    assert len(names) >= 4
    for name in names:
        with pytest.raises(Mismatch, match="the weight"):
            CASES[name].run(CPU)


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize("bits", [32, 16, 8])
def test_a_moment_that_is_not_stored_is_caught(after_steps, key, bits):
    after_steps(lambda param, state: state[key].view(-1)[-3:].zero_())
    with pytest.raises(Mismatch, match=f"{key} of"):
        CASES[f"adamw, fp32 weights, {bits}-bit state"].run(CPU)


@pytest.mark.parametrize("weights", ["bf16", "fp16", "int8"])
def test_weights_that_round_to_nearest_are_caught(monkeypatch, weights):
    # int8 has no switch for it, and would stay where it is.
    adamw = slimstep.AdamW
    nearest = {"lr": 0} if weights == "int8" else {"stochastic_rounding": False}
    monkeypatch.setattr(slimstep, "AdamW", lambda params, **it: adamw(params, **it | nearest))
    with pytest.raises(Mismatch, match="the mean"):
        CASES[f"stochastic rounding of {weights} weights"].run(CPU)


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize("bits", [16, 8])
def test_state_that_always_rounds_one_way_is_caught(after_steps, key, bits):
    after_steps(lambda param, state: state[key][:, 2:].fill_(state[key][:, 2:].median()))
    with pytest.raises(Mismatch, match=f"the mean of {key} "):
        CASES[f"stochastic rounding of {bits}-bit state"].run(CPU)


def shift(_, values):
    values.copy_(values.roll(1, dims=0))


@pytest.mark.parametrize(
    ("name", "owner", "method", "damage"),
    [
        ("the random projection, rank 13", Optimizer, "projection", shift),
        ("the sketch projection, rank 1", Optimizer, "projection", shift),
        ("the exact SVD basis", Optimizer, "projection", shift),
        ("a 4-bit basis", Optimizer, "projection", lambda _, p: last(p).add_(1e-3)),
        ("int8 weights from and to bf16", Int8Weight, "decoded", shift),
        (
            "8-bit state loaded as 32-bit",
            Optimizer,
            "load_state_dict",
            lambda opt, _: [last(it["exp_avg_sq"]).mul_(1.01) for it in opt.state.values()],
        ),
        (
            "Radius's mask, fp16 weights, 8-bit state",
            _C.SparseMask,
            "select",
            lambda mask, _: shift(None, mask.bits[:-1]),
        ),
        ("temporal attention, width 6", _temporal.Attention, "forward", shift),
        (
            "temporal attention, width 6",
            _temporal.Attention,
            "backward",
            lambda _, it: it[1].neg_(),
        ),
        ("Radius's packing, bf16 gradients", _C.MaskedGradients, "pack", None),
        ("Radius's packing, bf16 gradients", _C.MaskedGradients, "unpack", None),
        ("Radius's packing, bf16 gradients", _C.MaskedGradients, "release_residuals", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_or_idle_kernel_is_caught(spoil, monkeypatch, name, owner, method, damage):
    if damage:
        spoil(owner, method, damage)
    else:
        monkeypatch.setattr(owner, method, lambda *args: None)
    with pytest.raises(Mismatch):
        CASES[name].run(CPU)


def test_a_kernel_that_raises_is_a_failure_and_the_rest_go_on(command, only):
    def launch(device):
        raise RuntimeError("no kernel image\nand advice")

    only(*[Case("launch", launch)] * 12, CASES[MINI])
    status, out, err = command("check")
    assert status == 1 and "Traceback" not in out + err
    assert "12 of 13 cases FAIL\n  launch: RuntimeError: no kernel image\n" in out
    assert "and 2 more" in out


def test_an_interrupted_check_ends_its_trial(command, only, monkeypatch):
    def interrupt(device):
        raise KeyboardInterrupt

    ended, end_trial = [], _C.end_trial
    monkeypatch.setattr(_C, "end_trial", lambda: ended.append(end_trial()))
    only(Case("interrupt", interrupt))
    assert (command("check")[0], len(ended)) == (130, 1)


@pytest.fixture
def one_gpu(monkeypatch):
    gpu = types.SimpleNamespace(name="Some GPU", major=9, minor=0, total_memory=8 * 10**10)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)


def test_a_gpu_beside_a_build_without_cuda_is_said_plainly(command, only, one_gpu, monkeypatch):
    only()
    monkeypatch.setattr(_C, "has_cuda", lambda: False)
    status, out, _ = command("check")
    assert (status, out.splitlines()[-1]) == (0, "Passed on the CPU only.")
    assert "Some GPU, sm_90, 80.00 GB" in out and "slimstep was built without CUDA" in out


def test_a_gpu_gets_the_cases_too(command, only, one_gpu, monkeypatch):
    def wrong_on_a_gpu(device):
        if device.type == "cuda":
            raise Mismatch("it", 2, 1)

    only(Case("case", wrong_on_a_gpu))
    details = {"compiler": "c++", "cuda": "12.8", "cuda_architectures": "90"}
    monkeypatch.setattr(_C, "has_cuda", lambda: True)
    monkeypatch.setattr(_C, "build_details", lambda: details)
    status, out, _ = command("check")
    assert status == 1 and "CUDA 12.8 for 90" in out
    assert "cuda:0, cuda kernels: 1 of 1 cases FAIL\n  case: it is off by 2, where 1" in out


def test_an_impossible_instruction_set_fails_but_leaves_the_report(command, only, monkeypatch):
    def refuse():
        raise ValueError("SLIMSTEP_CPU is 'sse9', but this processor runs only: baseline")

    only(CASES[MINI])
    monkeypatch.setattr(_C, "cpu_kernels", refuse)
    status, out, _ = command("check")
    assert status == 1 and "error: SLIMSTEP_CPU is 'sse9'" in out and "all 1 cases match" in out


def test_products_are_exact_whatever_precision_the_process_has_asked_for(command, only):
    seen = []
    only(Case("case", lambda device: seen.append(torch.get_float32_matmul_precision())))
    torch.set_float32_matmul_precision("medium")
    assert command("check")[0] == 0
    assert (set(seen), torch.get_float32_matmul_precision()) == ({"highest"}, "medium")
