"""The software and hardware that slimstep finds itself on, as a bug report needs them."""

import os
import platform
from pathlib import Path
from typing import Any

import torch

import slimstep
from slimstep import _C
from slimstep.cli.common import machine
from slimstep.cli.common.errors import CommandError, first_line
from slimstep.cli.common.formatting import format_bytes


def survey() -> dict[str, Any]:
    """Never raises for a broken setup: `errors` says what is wrong with it."""
    errors, kernels, gpus = [], None, []
    try:
        kernels = machine.kernels_name(torch.device("cpu"))
    except CommandError as error:
        errors.append(str(error))
    try:
        gpus = _gpus()
    except RuntimeError as error:
        errors.append(f"torch cannot open the GPUs: {first_line(error)}")
    return {
        "slimstep": slimstep.__version__,
        "build": _C.build_details(),
        "has_cuda": _C.has_cuda(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": str(torch.__version__),
        "torch_cuda": torch.version.cuda,
        "cpu": _cpu_name(),
        "threads": torch.get_num_threads(),
        "cpu_kernel_sets": _C.cpu_kernel_sets(),
        "cpu_kernels": kernels,
        "SLIMSTEP_CPU": os.environ.get("SLIMSTEP_CPU") or None,
        "gpus": gpus,
        "errors": errors,
    }


def _cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _gpus() -> list[dict[str, Any]]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [
        {
            "device": f"cuda:{index}",
            "name": gpu.name,
            "architecture": f"sm_{gpu.major}{gpu.minor}",
            "memory_bytes": gpu.total_memory,
        }
        for index, gpu in enumerate(map(torch.cuda.get_device_properties, range(count)))
    ]


def describe(found: dict[str, Any]) -> str:
    build = found["build"]
    cuda = "without CUDA"
    if found["has_cuda"]:
        cuda = f"CUDA {build['cuda']} for {build['cuda_architectures']}"
    torch_cuda = f"CUDA {found['torch_cuda']}" if found["torch_cuda"] else "without CUDA"
    sets = ", ".join(found["cpu_kernel_sets"])
    gpus = [
        (
            gpu["device"],
            f"{gpu['name']}, {gpu['architecture']}, {format_bytes(gpu['memory_bytes'])}",
        )
        for gpu in found["gpus"]
    ]
    lines = [
        ("slimstep", found["slimstep"]),
        ("build", f"{build['compiler']}, {cuda}"),
        ("Python", f"{found['python']}, {found['system']}"),
        ("torch", f"{found['torch']}, {torch_cuda}"),
        ("CPU", found["cpu"]),
        ("threads", found["threads"]),
        ("CPU kernels", f"{found['cpu_kernels'] or 'none'} in use, of {sets}"),
        ("SLIMSTEP_CPU", found["SLIMSTEP_CPU"] or "not set"),
        *(gpus or [("GPU", "torch finds none")]),
    ]
    return "\n".join(f"{name:<14}{value}" for name, value in lines)
