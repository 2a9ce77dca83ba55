"""What nvcc made of the CUDA kernels, read from the library that ships. It needs no GPU."""

import os
import re
from importlib import metadata

import pytest
import torch

from instructions import LIBRARY, MAIN_LOOPS
from machine_code import dump, kernels_in
from slimstep import _C

THREADS = 256
# Of one multiprocessor. Both architectures hold 2048 threads, and keep 1 kB for each block.
REGISTERS, HALF_OF_THE_THREADS = 65536, 1024
SHARED_BYTES = {"sm_80": 164 * 1024, "sm_90": 228 * 1024}

# The 16-byte loads and stores in each kernel's loops. A tensor has two if it is always fp32, three
# if it may also be 16-bit, and none if it is int8, of which a thread has 8 bytes. They are counted
# because nvcc may split one of them and leave the rest.
WIDE_ACCESSES = {
    "Reduce AnyFloat": (14, 0),
    "Reduce Bf16": (10, 0),
    "Sketch AnyFloat": (13, 0),
    "Sketch Fp32": (14, 0),
    "Sketch Bf16": (10, 0),
    "Part": (6, 0),
    "Norm AnyFloat": (3, 0),
    "Norm Bf16": (12, 0),
    "Moments": (8, 8),
    "Recode": (6, 6),
    "Update AnyFloat": (8, 3),
    "Update AnyInt8": (5, 0),
    "Update Bf16": (8, 2),
    "Update Int8": (6, 0),
    "AdamW AnyFloat": (12, 9),
    "AdamW AnyInt8": (9, 6),
    "AdamW Bf16State": (8, 6),
    "AdamW Fp32Codes": (8, 4),
    "AdamW Bf16Codes": (4, 2),
    "AdamW Int8Codes": (2, 0),
    "Apply AnyFloat": (9, 8),
    "Apply AnyInt8": (8, 5),
    "Apply Bf16": (4, 1),
    "Apply Int8": (3, 0),
    "Sweep AnyFloat": (8, 3),
    "Sweep AnyInt8": (5, 0),
    "Sweep Bf16": (8, 2),
    "Sweep Int8": (8, 0),
    "Dequantize": (0, 3),
    "Decode": (0, 2),
}
# In these a block makes one pass over its chunk, with no loop.
WIDE_ACCESSES_OF_ONE_PASS = {"Select": (9, 0), "Pack": (3, 0), "Unpack": (3, 3)}


def assert_wide(instructions, expected, name):
    found = re.findall(r"\b(LDG|STG)\.E[.A-Z]*\.128", "\n".join(instructions))
    loads, stores = expected
    assert found.count("LDG") >= loads, name
    assert found.count("STG") >= stores, name


@pytest.fixture(scope="module", params=SHARED_BYTES)
def architecture(request):
    try:
        metadata.version("nvidia-cuda-cuobjdump")
    except metadata.PackageNotFoundError:
        pytest.skip("nvidia-cuda-cuobjdump is not installed")
    if not _C.has_cuda() or f"{request.param}.cubin" not in dump(LIBRARY, "--list-elf"):
        # Without a GPU, scripts/setup builds for both, and CI must not pass without reading them.
        is_expected = os.environ.get("SLIMSTEP_CI") and not torch.cuda.is_available()
        (pytest.fail if is_expected else pytest.skip)(f"slimstep was not built for {request.param}")
    return request.param


@pytest.fixture(scope="module")
def kernels(architecture):
    return kernels_in(LIBRARY, architecture)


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


def test_main_loops_keep_to_their_budgets_of_instructions(kernels):
    for name, loop in MAIN_LOOPS.items():
        assert loop.instructions_a_byte(kernels) <= loop.budget, name
        # No element takes less than a conversion and two products, so this is the whole loop.
        assert loop.instructions_an_element(kernels) > 3, name
