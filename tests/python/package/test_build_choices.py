"""What the build makes of a torch, an nvcc and the GPUs. Those here are stand-ins."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
# No machine has a real nvcc of this version, which the build would find too.
MAJOR = 42


@pytest.fixture
def torch_root(tmp_path):
    (library := tmp_path / "torch/lib/libc10_cuda.so").parent.mkdir(parents=True)
    library.write_bytes(f"\0libcudart.so.{MAJOR}\0".encode())
    (tmp_path / "torch/version.py").write_text(f"cuda: Optional[str] = '{MAJOR}.3'\n")
    return tmp_path / "torch"


def add_nvcc(folder, version, architectures=(75, 80, 86, 90, 100, 120)):
    folder.mkdir(parents=True)
    codes = " ".join(f"sm_{it}" for it in architectures)
    script = f'[ "$1" = --version ] && echo "release {version}, V" || printf "%s\\n" {codes}'
    (folder / "nvcc").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvcc").chmod(0o755)


def cmake(*arguments, **variables):
    steering = ("CUDAARCHS", "TORCH_CUDA_ARCH_LIST", "CUDACXX")
    environment = {key: value for key, value in os.environ.items() if key not in steering}
    command = [shutil.which("cmake"), *arguments]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
    return done.returncode, done.stderr


@pytest.fixture
def choose(torch_root, tmp_path):
    def choose(cuda="AUTO", gpus="", **variables):
        options = [
            f"-DTORCH_ROOT={torch_root}",
            f"-DSLIMSTEP_CUDA={cuda}",
            f"-DSLIMSTEP_GPUS={gpus}",
        ]
        script = ROOT / "cmake/choose-cuda.cmake"
        return cmake(*options, "-P", script, CUDA_HOME=str(tmp_path / "cuda"), **variables)

    return choose


def test_an_nvcc_of_another_major_version_is_refused_where_cuda_is_needed(choose, tmp_path):
    add_nvcc(tmp_path / "cuda/bin", f"{MAJOR + 1}.0")
    for how in ({"gpus": "90"}, {"cuda": "ON"}):
        status, message = choose(**how)
        assert status != 0
        assert f"only nvcc {MAJOR + 1}.0" in message and f"torch has CUDA {MAJOR}" in message
        assert f"pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]=={MAJOR}.3.*'" in message
    assert "SLIMSTEP_CUDA=off" in choose(gpus="90")[1]
    for how in ({}, {"cuda": "OFF", "gpus": "90"}):
        status, message = choose(**how)
        assert (status, "CPU only" in message) == (0, True)


def test_pips_nvcc_is_found_behind_one_that_does_not_fit(choose, tmp_path):
    add_nvcc(tmp_path / "cuda/bin", "11.8")
    add_nvcc(tmp_path / f"nvidia/cu{MAJOR}/bin", f"{MAJOR}.1")
    assert f"with {tmp_path}/nvidia/cu{MAJOR}/bin/nvcc" in choose(gpus="90")[1]


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({}, "75-real;80-real;90;100-real;120-real"),
        ({"gpus": "86"}, "86"),
        ({"gpus": "86", "TORCH_CUDA_ARCH_LIST": "5.2 6.1 8.0;9.0a+PTX"}, "80-real;90"),
        ({"TORCH_CUDA_ARCH_LIST": "Ampere;Hopper"}, "80;90"),
        ({"gpus": "86", "TORCH_CUDA_ARCH_LIST": "8.0", "CUDAARCHS": "75;90-real"}, "75;90-real"),
    ],
)
def test_the_architectures(choose, tmp_path, how, expected):
    add_nvcc(tmp_path / "cuda/bin", f"{MAJOR}.0")
    assert f"CPU and CUDA ({expected})" in choose(**how)[1]


def test_what_nvcc_cannot_target_is_left_out_unless_it_is_the_gpu(choose, tmp_path):
    add_nvcc(tmp_path / "cuda/bin", f"{MAJOR}.0", architectures=(75, 80, 90))
    assert "(75-real;80-real;90)" in choose()[1]
    status, message = choose(gpus="120")
    assert status != 0 and "architecture 120" in message
    assert "'sm_90'" in choose(TORCH_CUDA_ARCH_LIST="sm_90")[1]


def test_a_torch_before_2_8_is_refused_before_anything_compiles(torch_root, tmp_path):
    headers = torch_root / "include/torch/csrc/api/include/torch"
    (headers / "optim").mkdir(parents=True)
    (headers / "optim/optimizer.h").touch()
    parts = {"MAJOR": 2, "MINOR": 7, "PATCH": 1}
    lines = [f"#define TORCH_VERSION_{name} {number}\n" for name, number in parts.items()]
    (headers / "version.h").write_text("".join(lines))
    status, message = cmake("-S", ROOT, "-B", tmp_path / "build", f"-DTORCH_ROOT={torch_root}")
    assert status != 0 and "slimstep needs torch 2.8 or later, and this is 2.7.1." in message
