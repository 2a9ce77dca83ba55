"""What the commands need to know about devices, number types and memory."""

import ctypes
import platform
import resource
import sys
from pathlib import Path

import torch

from slimstep import _C
from slimstep.cli.common.errors import CommandError, first_line
from slimstep.cli.common.launch import Launch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def available_device(name: str) -> torch.device:
    kind, colon, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise CommandError(f"--device {name} has no slimstep kernels: use cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        raise CommandError(f"--device {name} is not available: torch finds no CUDA GPU")
    number, count = int(index or 0), torch.cuda.device_count()
    if number >= count:
        raise CommandError(f"--device {name} is not available: the last GPU is cuda:{count - 1}")
    if not _C.has_cuda():
        raise CommandError(
            f"--device {name} is not available: slimstep was built without CUDA; "
            "build it again here with SLIMSTEP_CUDA=on, which names what is missing"
        )
    return torch.device("cuda", number)


def own_device(name: str, place: Launch) -> torch.device:
    if name.startswith("cuda:") and place.local_size > 1:
        raise CommandError(
            f"--device {name} would put {place.local_size} ranks on one GPU: give --device cuda, "
            "and choose the GPUs by CUDA_VISIBLE_DEVICES"
        )
    is_by_rank = name == "cuda" and place.by_torchrun
    return available_device(f"cuda:{place.local_rank}" if is_by_rank else name)


def kernels_name(device: torch.device) -> str:
    if device.type == "cuda":
        return "cuda"
    try:
        return str(_C.cpu_kernels())
    except (RuntimeError, ValueError) as error:  # SLIMSTEP_CPU asks for the impossible.
        raise CommandError(first_line(error)) from None


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, CUDA kernels"
    threads = torch.get_num_threads()
    return f"CPU, {kernels_name(device)} kernels, {threads} thread{'s' if threads > 1 else ''}"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or (
        "DefaultCPUAllocator" in str(error)
    )


def return_freed_memory() -> None:
    """Has glibc map each block of a megabyte or more by itself, and unmap it when it is freed.

    Otherwise blocks of up to 32 MB share a heap, whose holes can add a half to the peak.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    m_trim_threshold, m_mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(m_mmap_threshold, 1 << 20)
    # Fixing one threshold also fixes the other, at a size that would shrink the heap constantly.
    libc.mallopt(m_trim_threshold, 16 << 20)


def peak_bytes(device: torch.device) -> int:
    """The process's peak resident size, or on a GPU the most that torch has allocated there."""
    if device.type == "cuda":
        return int(torch.cuda.max_memory_allocated(device))
    # Linux's getrusage starts from the parent process's peak, so prefer /proc.
    status = Path("/proc/self/status")
    if status.exists():
        for line in status.read_bytes().splitlines():
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
