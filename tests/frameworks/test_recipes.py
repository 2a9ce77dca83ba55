"""The recipes that need environments of their own, which scripts/test-frameworks makes."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

from tiny_model import RECIPES, check_trainer_runs, save_tiny_model

ROOT = Path(__file__).parents[2]
QUIET = {"AXOLOTL_DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


@pytest.fixture
def train_and_resume(tmp_path):
    def train_and_resume(framework, command, recipe, changes):
        path = f"{ROOT}/build/frameworks/{framework}/bin{os.pathsep}{os.environ['PATH']}"
        env = os.environ | QUIET | {"PATH": path, "HF_HOME": str(tmp_path / "cache")}
        config = yaml.safe_load((RECIPES / recipe).read_text()) | {"learning_rate": 1e-2} | changes
        resume = {"resume_from_checkpoint": str(tmp_path / "unbroken/checkpoint-10")}
        for name, more in (("unbroken", {}), ("resumed", resume)):
            file = tmp_path / f"{name}.yaml"
            file.write_text(yaml.safe_dump(config | more | {"output_dir": str(tmp_path / name)}))
            subprocess.run([*command.split(), file], cwd=ROOT, env=env, check=True)
        return tmp_path / "unbroken", tmp_path / "resumed"

    return train_and_resume


@pytest.mark.parametrize(("method", "state_key"), [("apollo", "update_norm"), ("galore", "basis")])
def test_llama_factory(train_and_resume, tmp_path, method, state_key):
    model = str(save_tiny_model(tmp_path / "model"))
    changes = {"model_name_or_path": model, "use_apollo": False} | {f"use_{method}": True}
    command = "slimstep stand-in llamafactory-cli train"
    runs = train_and_resume("llamafactory", command, "llama_factory.yaml", changes)
    check_trainer_runs(*runs, state_key)


def test_axolotl(train_and_resume, tmp_path):
    model = str(save_tiny_model(tmp_path / "model"))
    changes = {"base_model": model, "dataset_prepared_path": str(tmp_path / "prepared")}
    runs = train_and_resume("axolotl", "axolotl train --launcher python", "axolotl.yaml", changes)
    check_trainer_runs(*runs, "row_averages")
