"""The training loop, shared by `slimstep train` and the benchmarks."""

import contextlib
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from slimstep._optim.grouping import ROLE_KEY, groups_by_role
from slimstep._optim.roles import EMBEDDINGS, EXPERTS, MATRICES, VECTORS
from slimstep.cli.common.layout import ONE_RANK, RankLayout
from slimstep.cli.common.loss import returning_loss
from slimstep.cli.common.machine import DTYPES
from slimstep.cli.common.models import MODELS, build_model, checkpointing_method
from slimstep.cli.common.optimizers import Recipe
from slimstep.cli.common.settings import Settings
from slimstep.cli.train.batch_size import BatchSize
from slimstep.cli.train.pretrained import Pretrained
from slimstep.cli.train.text import Corpus

_WARM_UP_FRACTION = 0.1
_FINAL_LR_FACTOR = 0.1
# Enough to settle the loss to about 0.01, and it keeps a huge file's validation short.
_MOST_VALIDATION_WINDOWS = 1024


def lr_factor(step: int, steps: int) -> float:
    """A linear warm-up, then a cosine that ends at a tenth. `step` counts from 0."""
    warm_up = max(1, round(steps * _WARM_UP_FRACTION))
    if step < warm_up:
        return (step + 1) / warm_up
    progress = (step + 1 - warm_up) / (steps - warm_up)
    return _FINAL_LR_FACTOR + (1 - _FINAL_LR_FACTOR) * (1 + math.cos(math.pi * progress)) / 2


class Training:
    """A run's whole state is its model, its optimizer, its batch size and the steps done."""

    # A subclass in `parallel` sets this.
    radius: Any = None

    def __init__(
        self,
        settings: Settings,
        recipe: Recipe,
        corpus: Corpus,
        device: torch.device,
        source: Pretrained | None = None,
        layout: RankLayout = ONE_RANK,
    ) -> None:
        self.settings = settings = settings.completed_from(
            recipe, source.hidden if source else None
        )
        assert settings.lr is not None and settings.embedding_lr is not None
        self._peak_rates = dict.fromkeys((MATRICES, EXPERTS), settings.lr)
        self._peak_rates |= dict.fromkeys((EMBEDDINGS, VECTORS), settings.embedding_lr)
        self.corpus = corpus
        self.device = device
        self.dtype = DTYPES[settings.dtype]
        self.layout = layout
        self.rank = dist.get_rank() if layout.size > 1 else 0
        self._rows = layout.micro_batch(settings)
        self.step = 0
        # One for each step done.
        self.losses: list[float] = []
        torch.manual_seed(settings.seed)
        model = self._whole_model(source)
        self.parameter_count = sum(parameter.numel() for parameter in model.parameters())
        if settings.checkpoint_activations:
            # The reentrant kind can deliver a gradient in parts, which step_in_backward refuses.
            getattr(model, checkpointing_method())({"use_reentrant": False})
        self.model = self._own_part(model)
        # What a training pass calls: the model, or DDP around it.
        self._wrapped = self.model
        optimizer: Any = recipe.build(self.model, settings.lr, settings.rank)
        optimizer.max_grad_norm = settings.max_grad_norm
        self.optimizer = optimizer
        self._prepare()
        self.batch_size = BatchSize(self.model, settings, self.layout)

    def _whole_model(self, source: Pretrained | None) -> Any:
        settings, dtype, int8 = self.settings, self.dtype, self.settings.int8_weights
        if source:
            return source.load_model(dtype, self.device, int8)
        return build_model(MODELS[settings.model], settings.seq_len, dtype, self.device, int8)

    def _own_part(self, model: Any) -> Any:
        return model

    def _prepare(self) -> None:
        """Sets up what needs both the model and the optimizer."""
        settings = self.settings
        if settings.step_in_backward:
            holds = not settings.no_hold_gradients
            self.optimizer.step_in_backward(settings.accumulate, hold_gradients=holds)

    def sort_as_saved(self, saved_roles: dict[str, str]) -> None:
        """Gives the optimizer's parameters the roles that they had, by name, in a saved run."""
        optimizer = self.optimizer
        own = {param: it[ROLE_KEY] for it in optimizer.param_groups for param in it["params"]}
        roles = {
            param: saved_roles.get(name, own[param])
            for name, param in self.model.named_parameters()
        }
        if roles != own:
            optimizer.param_groups.clear()
            for group in groups_by_role(roles):
                optimizer.add_param_group(group)

    def load_whole(self, weights: dict[str, torch.Tensor], optimizer: dict[str, Any]) -> None:
        """Takes the state dicts of a run in one process."""
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(optimizer)

    def remaining_steps(self) -> Iterator[float]:
        """Trains, and yields each step's loss at a point where the run can be saved."""
        settings = self.settings
        self.model.train()
        while self.step < settings.steps:
            for group in self.optimizer.param_groups:
                group["lr"] = self._peak_rates[group["name"]] * self._lr_factor()
            # Dropout depends on seed and step alone, as the batch does: there is no state to save.
            seed = random.Random(f"dropout:{settings.seed}:{self.step}").getrandbits(63)
            torch.manual_seed(seed + self.rank)
            loss = self._gradients(self.batch_size.begin_step(self.step))
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step += 1
            self.losses.append(float(loss))
            yield self.losses[-1]

    def _lr_factor(self) -> float:
        return lr_factor(self.step, self.settings.steps)

    def _gradients(self, sequences: int) -> torch.Tensor | float:
        """Takes the step's sequences forward and backward, and returns their loss."""
        return self._own_gradients(range(sequences))

    def _own_gradients(self, sequences: range) -> torch.Tensor:
        total, count = torch.zeros((), device=self.device), len(sequences) // self._rows
        for index, batch in enumerate(self._batches(sequences, self._rows)):
            with self._pass(is_last=index == count - 1):
                loss = self._loss(batch) / count
                torch.autograd.backward(loss)
            self.batch_size.observe()
            total += loss.detach()
        return total

    def _pass(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        """Holds one forward and backward pass."""
        return contextlib.nullcontext()

    def _batches(self, sequences: range, rows: int) -> Iterator[torch.Tensor]:
        settings = self.settings
        return self.corpus.training_batches(
            settings.seed, self.step, sequences, rows, settings.seq_len
        )

    def validation_loss(self) -> float:
        """Cross-entropy in nats per token."""
        settings = self.settings
        # At most a third of the training's work, which matters in a short trial of a big model.
        most = min(_MOST_VALIDATION_WINDOWS, settings.steps * settings.accumulate * settings.batch)
        self.model.eval()
        with torch.no_grad():
            batches = self.corpus.validation_batches(settings.batch, settings.seq_len, most)
            loss = self._mean_loss(batches)
        self.model.train()
        return loss

    def _mean_loss(self, batches: Iterator[torch.Tensor]) -> float:
        total, rows = 0.0, 0
        for batch in batches:
            total += self._loss(batch).item() * len(batch)
            rows += len(batch)
        return total / rows

    def _loss(self, windows: torch.Tensor) -> torch.Tensor:
        windows = windows.to(self.device)
        with returning_loss(self.model, windows[:, 1:]):
            loss: torch.Tensor = self._wrapped(input_ids=windows[:, :-1], use_cache=False)
        return loss
