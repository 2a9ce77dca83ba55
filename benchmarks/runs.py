"""Training runs that are kept in a JSON Lines file, so that a benchmark can go on later."""

import json
import math
import statistics
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from slimstep.cli.bench.timing import state_bytes
from slimstep.cli.common.errors import CommandError, is_installed
from slimstep.cli.common.formatting import note
from slimstep.cli.common.optimizers import Recipe
from slimstep.cli.common.settings import Settings
from slimstep.cli.train.text import Corpus
from slimstep.cli.train.training import Training

_CURVE_POINTS = 30


@dataclass(frozen=True)
class Result:
    validation_loss: float  # Infinite if the run diverged.
    state_bytes: int
    steps: int
    curve: list[list[float]]  # Steps, tokens, and the mean training loss since the last point.


class Runs:
    def __init__(self, path: Path, corpus: Corpus, loop: type[Training] = Training) -> None:
        path.touch()
        self._path, self._corpus, self._loop = path, corpus, loop

    def result(self, settings: Settings, recipe: Recipe) -> Result:
        chosen = asdict(settings.completed_from(recipe))
        run = {name: value for name, value in chosen.items() if value not in (None, False)}
        run |= {"seed": settings.seed, "text_digest": self._corpus.digest}
        run |= {"loop": self._loop.__name__}
        record = self._recorded(run)
        if record is None:
            record = {"run": run, **self._train(settings, recipe)}
            self._append(record)
            rates = " and ".join(f"{run[it]:g}" for it in ("lr", "embedding_lr") if it in run)
            note(
                f"{run['optimizer']}, lr {rates}, {run['steps']} steps, seed {run['seed']}: "
                f"loss {record['validation_loss'] or math.inf:.3f} in {record['seconds']} s"
            )
        return Result(
            record["validation_loss"] or math.inf,
            record["state_bytes"],
            record["steps"],
            record["curve"],
        )

    def _train(self, settings: Settings, recipe: Recipe) -> dict[str, Any]:
        if not is_installed(recipe.needs):
            raise CommandError(f"{settings.optimizer} needs {recipe.needs}, which is not installed")
        started = time.perf_counter()
        training = self._loop(settings, recipe, self._corpus, torch.device("cpu"))
        span, curve = max(1, settings.steps // _CURVE_POINTS), []
        for loss in training.remaining_steps():
            if not math.isfinite(loss):
                break
            if training.step % span == 0:
                mean = statistics.fmean(training.losses[-span:])
                curve.append([training.step, training.batch_size.tokens, round(mean, 4)])
        loss = training.validation_loss()
        return {
            "validation_loss": loss if math.isfinite(loss) else None,
            "state_bytes": state_bytes(training.optimizer),
            "steps": training.step,
            "seconds": round(time.perf_counter() - started, 1),
            "curve": curve,
        }

    def _recorded(self, run: dict[str, Any]) -> dict[str, Any] | None:
        for line in self._path.read_text().splitlines():
            try:
                record = json.loads(line)
            except json.JSONDecodeError:  # Cut off by a kill, so that run is done again.
                continue
            if record["run"] == run:
                return record
        return None

    def _append(self, record: dict[str, Any]) -> None:
        ends_mid_line = self._path.read_bytes()[-1:] not in (b"", b"\n")
        with self._path.open("a") as file:
            file.write("\n" * ends_mid_line + json.dumps(record) + "\n")
