"""Everything that decides a training run's result, and so belongs in its checkpoint."""

import os
from dataclasses import asdict, dataclass, replace
from typing import Any

from slimstep.cli.common.command import flag_of
from slimstep.cli.common.errors import CommandError
from slimstep.cli.common.models import MODELS
from slimstep.cli.common.optimizers import Recipe

# The switches that save memory, and their help.
SWITCHES = {
    "--int8-weights": "store the linear layers' weights in int8",
    "--step-in-backward": "update each weight in backward, and free its gradient",
    "--no-hold-gradients": "with --step-in-backward, keep no gradient between micro-batches: "
    "galore sums its projection, and all else takes a smaller step in each",
    "--checkpoint-activations": "recompute each layer in backward",
}


@dataclass(frozen=True)
class Settings:
    """Each field is the `train` flag of the same name. None stands for "not chosen"."""

    optimizer: str = "apollo-mini"
    model: str = "small"
    rank: int | None = None
    lr: float | None = None
    embedding_lr: float | None = None
    max_grad_norm: float | None = None
    steps: int = 600
    batch: int = 16
    seq_len: int = 64
    dtype: str = "fp32"
    seed: int = 0
    text: str | None = None
    valid_text: str | None = None
    field: str | None = None
    accumulate: int = 1
    adaptive_batch: float | None = None
    int8_weights: bool = False
    step_in_backward: bool = False
    no_hold_gradients: bool = False
    checkpoint_activations: bool = False
    radius: float | None = None
    radius_start: int | None = None
    radius_interval: int | None = None

    @property
    def is_fine_tuning(self) -> bool:
        return self.model not in MODELS

    def completed_from(self, recipe: Recipe, hidden: int | None = None) -> "Settings":
        """With the optimizer's own rate and rank where none was chosen. A model that is not a
        preset must give its `hidden` size."""
        rank = recipe.default_rank(hidden or MODELS[self.model].hidden)
        lr = recipe.fine_tuning_lr if self.is_fine_tuning else recipe.lr
        if self.rank not in (None, rank) and not callable(recipe.rank):
            reason = "projects nothing" if rank is None else f"always has rank {rank}"
            raise CommandError(
                f"--rank {self.rank} does not apply to --optimizer {self.optimizer}, which {reason}"
            )
        lr = lr if self.lr is None else self.lr
        chosen = replace(self, rank=self.rank or rank, lr=lr)
        if self.embedding_lr is None:
            factor = 1 if self.is_fine_tuning else recipe.embedding_factor
            chosen = replace(chosen, embedding_lr=factor * lr)
        return chosen if self.radius is None else chosen._with_radius_defaults()

    def _with_radius_defaults(self) -> "Settings":
        # A short run needs its masks renewed sooner than the paper's 200 steps.
        interval = self.radius_interval or min(200, max(2, self.steps // 12))
        start = self.steps // 5 if self.radius_start is None else self.radius_start
        # Its dense steps deliver all that was held back since the last one.
        norm = self.max_grad_norm or 1.0
        return replace(self, radius_start=start, radius_interval=interval, max_grad_norm=norm)

    def with_absolute_paths(self) -> "Settings":
        """So that the run can be resumed from any folder."""
        is_folder = self.is_fine_tuning and os.path.isdir(self.model)
        return replace(
            self,
            model=os.path.abspath(self.model) if is_folder else self.model,
            text=self.text and os.path.abspath(self.text),
            valid_text=self.valid_text and os.path.abspath(self.valid_text),
        )

    def resumed_with(self, given: dict[str, Any]) -> "Settings":
        """These saved settings, after checking them against the flags given with --resume."""
        # A run may be lengthened, and its texts may move: their contents are compared instead.
        may_change = ["steps", "text", "valid_text", "field"]
        # These save memory, which a run that has moved to a smaller machine may need.
        may_change += ["step_in_backward", "no_hold_gradients", "checkpoint_activations"]
        # A run that has met spikes may need this.
        may_change.append("max_grad_norm")
        # A pretrained model may move too. Its tokens and its shapes are compared.
        if self.is_fine_tuning and given.get("model") not in MODELS:
            may_change.append("model")
        saved = asdict(self)
        conflicts = [
            f"{flag_of(name)} {value} (the checkpoint has {saved[name]})"
            for name, value in given.items()
            if name not in may_change and value != saved[name]
        ]
        if conflicts:
            raise CommandError(
                f"cannot resume with {', '.join(conflicts)}: "
                "leave a flag out to keep its saved value"
            )
        return replace(self, **given)
