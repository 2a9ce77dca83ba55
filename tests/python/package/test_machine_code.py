"""What nvcc made of the CUDA kernels, read from the library that ships. It needs no GPU."""

import os
import re
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import pytest
import torch

import slimstep
from slimstep import _C

LIBRARY = Path(slimstep.__file__).with_name("libslimstep.so")
THREADS = 256
# Of one multiprocessor. Both architectures hold 2048 threads, and keep 1 kB for each block.
REGISTERS, HALF_OF_THE_THREADS = 65536, 1024
SHARED_BYTES = {"sm_80": 164 * 1024, "sm_90": 228 * 1024}

# The 16-byte loads and stores in each kernel's loops. A tensor has two if it is always fp32, three
# if it may also be 16-bit, and none if it is int8, of which a thread has 8 bytes. They are counted
# because nvcc may split one of them and leave the rest.
WIDE_ACCESSES = {
    "ReduceTasks": (14, 0),
    "SketchTasks": (13, 0),
    "PartTasks": (6, 0),
    "NormTasks": (3, 0),
    "MomentsTasks": (8, 8),
    "RecodeTasks": (6, 6),
    "UpdateTasks FloatWeights": (8, 3),
    "UpdateTasks ByteWeights": (5, 0),
    "AdamWTasks FloatWeights": (12, 9),
    "AdamWTasks ByteWeights": (9, 6),
    "ApplyTasks FloatWeights": (9, 8),
    "ApplyTasks ByteWeights": (8, 5),
    "SweepTasks Bf16Run": (8, 2),
    "SweepTasks FloatWeights": (8, 3),
    "SweepTasks ByteWeights": (5, 0),
    "DequantizeTasks": (0, 3),
    "DecodeTasks": (0, 2),
}
# In these a block makes one pass over its chunk, with no loop.
WIDE_ACCESSES_OF_ONE_PASS = {"SelectTasks": (9, 0), "PackTasks": (3, 0), "UnpackTasks": (3, 3)}


@dataclass
class Kernel:
    resources: dict[str, int]
    code: dict[int, str]  # By address.

    def loops(self):
        """The first and last address of what a branch leads back over, up to the last way out."""
        end = max(address for address, text in self.code.items() if "EXIT" in text)
        return [
            (int(target[1], 16), address)
            for address, text in self.code.items()
            if (target := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) and address < end
        ]

    def inside(self, loops):
        return [text for at, text in self.code.items() if any(a <= at <= b for a, b in loops)]


def assert_wide(instructions, expected, name):
    found = re.findall(r"\b(LDG|STG)\.E[.A-Z]*\.128", "\n".join(instructions))
    loads, stores = expected
    assert found.count("LDG") >= loads, name
    assert found.count("STG") >= stores, name


def short_name(symbol):
    return " ".join(re.findall(r"\d([A-Z][A-Za-z]+Tasks|Bf16Run|FloatWeights|ByteWeights)", symbol))


def dump(*arguments):
    try:
        files = metadata.files("nvidia-cuda-cuobjdump")
    except metadata.PackageNotFoundError:
        pytest.skip("nvidia-cuda-cuobjdump is not installed")
    program = Path(next(file for file in files if file.name == "cuobjdump").locate())
    only_its_folder = {"PATH": str(program.parent)}  # nvdisasm is there too.
    command = [program, *arguments, LIBRARY]
    return subprocess.check_output(command, text=True, env=only_its_folder)


@pytest.fixture(scope="module", params=SHARED_BYTES)
def architecture(request):
    if not _C.has_cuda() or f"{request.param}.cubin" not in dump("--list-elf"):
        # Without a GPU, scripts/setup builds for both, and CI must not pass without reading them.
        is_expected = os.environ.get("SLIMSTEP_CI") and not torch.cuda.is_available()
        (pytest.fail if is_expected else pytest.skip)(f"slimstep was not built for {request.param}")
    return request.param


@pytest.fixture(scope="module")
def kernels(architecture):
    text = dump("--dump-sass", "--dump-resource-usage", "--gpu-architecture", architecture)
    usage = dict(re.findall(r"Function (\S+):\n(.*)", text))
    found = {}
    for section in text.split("Function : ")[1:]:
        symbol = section.split()[0]
        resources = {name: int(n) for name, n in re.findall(r"([A-Z]+):(\d+)", usage[symbol])}
        code = {int(at, 16): op for at, op in re.findall(r"/\*([0-9a-f]{4,5})\*/(.*?);", section)}
        found[short_name(symbol)] = Kernel(resources, code)
    assert len(found) == len(usage)
    assert found.keys() >= WIDE_ACCESSES.keys() | WIDE_ACCESSES_OF_ONE_PASS.keys()
    return found


def test_no_kernel_spills_or_uses_local_memory(kernels):
    for name, kernel in kernels.items():
        assert (kernel.resources["STACK"], kernel.resources["LOCAL"]) == (0, 0), name
        assert not re.search(r"\b(LDL|STL)\b", "\n".join(kernel.code.values())), name


def test_registers_and_shared_memory_leave_half_occupancy(kernels, architecture):
    blocks = HALF_OF_THE_THREADS // THREADS
    for name, kernel in kernels.items():
        assert kernel.resources["REG"] * HALF_OF_THE_THREADS <= REGISTERS, name
        assert (kernel.resources["SHARED"] + 1024) * blocks <= SHARED_BYTES[architecture], name


def test_main_loops_move_16_bytes_at_a_time(kernels):
    for name, expected in WIDE_ACCESSES.items():
        assert_wide(kernels[name].inside(kernels[name].loops()), expected, name)
    for name, expected in WIDE_ACCESSES_OF_ONE_PASS.items():
        assert_wide(kernels[name].code.values(), expected, name)


def test_slims_main_loop_has_at_most_8_instructions_a_byte_in_bf16(kernels):
    """A turn moves 6 bytes for each of a thread's 16 elements. Its inner loops serve wider rows."""
    kernel = kernels["SweepTasks Bf16Run"]
    first, last = main = max(kernel.loops(), key=lambda loop: loop[1] - loop[0])
    inner = [(a, b) for a, b in kernel.loops() if first < a and b < last]
    count = len(kernel.inside([main])) - len(kernel.inside(inner))
    assert 16 * 10 < count <= 8 * 16 * 6
