"""The command `slimstep check`."""

import argparse
import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from slimstep import _C
from slimstep.cli.check import format_cases, installation, mask_cases, step_cases, temporal_cases
from slimstep.cli.check.comparison import Case, Mismatch
from slimstep.cli.common import machine
from slimstep.cli.common.command import Outcome
from slimstep.cli.common.errors import first_line
from slimstep.cli.common.formatting import note

# One broken kernel fails many cases, and the report is meant to be pasted.
_MOST_LISTED = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def all_cases() -> list[Case]:
    kinds = format_cases, step_cases, mask_cases, temporal_cases
    return [case for kind in kinds for case in kind.cases()]


def run(args: argparse.Namespace) -> Outcome:
    found, cases = installation.survey(), all_cases()
    results = [_try_cpu(kernels, cases) for kernels in found["cpu_kernel_sets"]]
    cautions = []
    if found["has_cuda"]:
        results += [_try(torch.device(gpu["device"]), "cuda", cases) for gpu in found["gpus"]]
    elif found["gpus"]:
        cautions.append(
            "torch sees a GPU, but slimstep was built without CUDA and cannot step on it: "
            "build it again here with SLIMSTEP_CUDA=on, which names what is missing"
        )
    passed = not found["errors"] and not any(result["failures"] for result in results)
    verdict = [
        *(f"error: {error}" for error in found["errors"]),
        *(f"warning: {caution}" for caution in cautions),
        "FAILED" if not passed else "Passed on the CPU only." if cautions else "Passed.",
    ]
    parts = [installation.describe(found), "\n".join(map(_report, results)), "\n".join(verdict)]
    result = found | {"warnings": cautions, "results": results, "passed": passed}
    return Outcome(result, "\n\n".join(parts), status=int(not passed))


def _try_cpu(kernels: str, cases: list[Case]) -> dict[str, Any]:
    _C.begin_trial(kernels)
    try:
        result = _try(torch.device("cpu"), kernels, cases)
    finally:
        not_run = _C.end_trial()
    return result | {"kernels_not_run": not_run}


def _try(device: torch.device, kernels: str, cases: list[Case]) -> dict[str, Any]:
    # Said first, so that a crash of the whole process shows where it happened.
    note(f"checking the {kernels} kernels on {device}")
    with warnings.catch_warnings(), _exact_products():
        warnings.simplefilter("ignore")  # Some cases provoke the optimizers' warnings.
        failures = [failure for case in cases if (failure := _failure(case, device))]
    return {
        "device": str(device),
        "kernels": kernels,
        "cases": len(cases),
        "failures": failures,
        "kernels_not_run": None,  # Only the CPU's are counted.
    }


@contextlib.contextmanager
def _exact_products() -> Iterator[None]:
    """Some containers turn TF32 on for every program, and its rounding would look like a fault."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _failure(case: Case, device: torch.device) -> dict[str, Any] | None:
    size = allowed = None
    try:
        case.run(device)
        machine.synchronize(device)
    except Mismatch as mismatch:
        message = str(mismatch)
        if math.isfinite(mismatch.error + mismatch.allowed):  # JSON has no NaN.
            size, allowed = mismatch.error, mismatch.allowed
    except Exception as error:
        message = f"{type(error).__name__}: {first_line(error)}"
    else:
        return None
    return {"case": case.name, "message": message, "error": size, "allowed": allowed}


def _report(result: dict[str, Any]) -> str:
    failures, cases = result["failures"], result["cases"]
    outcome = f"{len(failures)} of {cases} cases FAIL" if failures else f"all {cases} cases match"
    lines = [f"{result['device']}, {result['kernels']} kernels: {outcome}"]
    lines += [f"  {failure['case']}: {failure['message']}" for failure in failures[:_MOST_LISTED]]
    if len(failures) > _MOST_LISTED:
        lines.append(f"  and {len(failures) - _MOST_LISTED} more, which --json lists")
    if result["kernels_not_run"]:
        lines.append(f"  no case reached: {', '.join(result['kernels_not_run'])}")
    return "\n".join(lines)
