"""Drives the CMake build. The project's metadata is in pyproject.toml."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CUDA = os.environ.get("SLIMSTEP_CUDA", "").upper() or "AUTO"
# scripts/wheel sets this, to build for other machines than this one.
IS_PORTABLE = bool(os.environ.get("SLIMSTEP_PORTABLE"))


def users_torch() -> ModuleType:
    try:
        import torch
    except ImportError:
        sys.exit(
            "slimstep is compiled against the torch that will run it. Install torch first, "
            "and then: pip install --no-build-isolation ."
        )
    return torch


def version() -> str:
    own = re.findall(r'__version__ = "(.+)"', (ROOT / "python/slimstep/__init__.py").read_text())[0]
    if not IS_PORTABLE:
        return own
    torch = users_torch()
    has_cuda = torch.version.cuda and CUDA != "OFF"
    kernels = "cu" + torch.version.cuda.replace(".", "") if has_cuda else "cpu"
    return f"{own}+torch{torch.__version__.partition('+')[0]}.{kernels}"


def cuda_options(torch: ModuleType) -> list[str]:
    if CUDA not in ("AUTO", "ON", "OFF"):
        sys.exit(f"SLIMSTEP_CUDA must be auto, on or off, but it is {CUDA.lower()!r}")
    if CUDA == "OFF" or not torch.version.cuda:
        return [f"-DSLIMSTEP_CUDA={CUDA}"]
    if IS_PORTABLE:  # Its version promises CUDA.
        return ["-DSLIMSTEP_CUDA=ON"]
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = sorted({"{}{}".format(*torch.cuda.get_device_capability(i)) for i in range(count)})
    return [f"-DSLIMSTEP_CUDA={CUDA}", f"-DSLIMSTEP_GPUS={';'.join(gpus)}"]


def cmake(*arguments: object) -> None:
    if shutil.which("cmake") is None:
        sys.exit("slimstep needs CMake 3.24 or later to build, and cmake was not found.")
    if subprocess.run(["cmake", *map(str, arguments)]).returncode != 0:
        sys.exit("slimstep could not be built. The cause is above.")


def configure(build: Path, torch: ModuleType) -> None:
    options = [
        *(["-GNinja"] if shutil.which("ninja") else []),
        "-DSLIMSTEP_PYTHON=ON",
        f"-DSLIMSTEP_PORTABLE={IS_PORTABLE}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DTORCH_ROOT={Path(torch.__file__).parent}",
        *cuda_options(torch),
        *shlex.split(os.environ.get("CMAKE_ARGS", "")),
    ]
    # CMake would keep the nvcc that suited another torch, and options that are no longer given.
    stamp, wanted = build / "configured-for.txt", shlex.join([torch.__version__, *options])
    is_fresh = not stamp.exists() or stamp.read_text() != wanted
    cmake("-S", ROOT, "-B", build, *options, *(["--fresh"] if is_fresh else []))
    stamp.write_text(wanted)


class CMakeBuild(build_ext):
    def run(self) -> None:
        torch = users_torch()
        build = ROOT / "build" / "cmake"
        in_tree = self.inplace or self.editable_mode
        package = (ROOT / "python" if in_tree else Path(self.build_lib).resolve()) / "slimstep"
        jobs = os.environ.get("MAX_JOBS", str(min(len(os.sched_getaffinity(0)), 16)))
        configure(build, torch)
        cmake("--build", build, "--target", "extensions", "--parallel", jobs)
        cmake("--install", build, "--component", "python", "--prefix", package)
        # Beside the extension and not in it, since under another torch it may not even load.
        (package / "torch_version.txt").write_text(torch.__version__)


setup(
    version=version(),
    ext_modules=[Extension("slimstep._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
