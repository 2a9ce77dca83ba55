"""What importing the package needs, and the choice of CPU instruction set."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from slimstep._native import check_torch

STEP_BESIDE_THE_REFERENCE = """
from slimstep import _reference as reference
from helpers import build, error_against, make_params

for method, rule in [("adamw", reference.AdamW), ("sketch", reference.Apollo)]:
    (p,) = make_params([(67, 131)])
    print(error_against(rule(p, lr=1e-2), build(method, [p])))
"""


def run_python(code, **environment):
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
    command = [sys.executable, "-c", prelude + code]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )


def test_import_needs_nothing_that_torch_does_not():
    result = run_python(
        "import torch\n"
        "before = set(sys.modules)\n"
        "import slimstep\n"
        "new = {name.split('.')[0] for name in set(sys.modules) - before}\n"
        "print(*sorted(new - sys.stdlib_module_names - {'torch'}))"
    )
    assert result.stdout.split() == ["slimstep"], result.stderr


@pytest.mark.parametrize("name", ["baseline", "avx2"])
def test_a_lesser_instruction_set_can_be_forced(name):
    if name == "avx2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("AVX2 is absent, or is what the other tests run on")
    result = run_python(STEP_BESIDE_THE_REFERENCE, SLIMSTEP_CPU=name)
    assert result.returncode == 0, result.stderr
    assert max(map(float, result.stdout.split())) < 1e-4


def test_unknown_instruction_set_is_an_error_that_names_the_variable():
    result = run_python(STEP_BESIDE_THE_REFERENCE, SLIMSTEP_CPU="sse9")
    assert result.returncode == 1  # an exception, not an abort
    message = result.stderr.strip().splitlines()[-1]
    assert "SLIMSTEP_CPU" in message and "sse9" in message


@pytest.mark.parametrize("running", ["2.15.0", "3.0.0+cpu"])
def test_only_the_torch_built_against_is_accepted(running):
    check_torch("2.14.1", "2.14.1")
    with pytest.raises(ImportError) as raised:
        check_torch("2.14.1", running)
    for part in ("2.14.1", running, "pip install"):
        assert part in str(raised.value)


STATE_KEYS_AFTER_NUMPYS = """
import numpy, torch, slimstep

def stepped(state):
    param = torch.nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    optimizer = slimstep.AdamW([param])
    optimizer.state[param] = state
    optimizer.step()
    return optimizer.state[param]

torchs = {"step": torch.tensor(1.0), "exp_avg": torch.ones(3), "exp_avg_sq": torch.ones(3)}
stepped({numpy.str_(key): value for key, value in torchs.items()})
print(*{type(key).__name__ for key in stepped({})})
"""


def test_one_optimizers_kind_of_state_keys_does_not_reach_another():
    result = run_python(STATE_KEYS_AFTER_NUMPYS)
    assert result.stdout.split() == ["str"], result.stderr
