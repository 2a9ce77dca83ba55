"""The training loop on several ranks: replicated, sharded, or in a pipeline."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

from slimstep import _C
from slimstep._optim.grouping import ROLE_KEY
from slimstep.cli.common import cpu_linear, ranks
from slimstep.cli.common.layout import RankLayout
from slimstep.cli.common.loss import cross_entropy, returning_loss
from slimstep.cli.common.models import MODELS, first_weights, from_config
from slimstep.cli.common.optimizers import Recipe
from slimstep.cli.common.settings import Settings
from slimstep.cli.train import cutting
from slimstep.cli.train.pretrained import Pretrained
from slimstep.cli.train.text import Corpus
from slimstep.cli.train.training import Training

# The target that cross_entropy leaves out.
_IGNORED = -100


def start(
    settings: Settings,
    recipe: Recipe,
    corpus: Corpus,
    device: torch.device,
    source: Pretrained | None,
    layout: RankLayout,
) -> Training:
    kind = _Pipelined if layout.pp > 1 else _Sharded if layout.shards > 1 else _Replicated
    return kind(settings, recipe, corpus, device, source, layout)


class _Parallel(Training):
    """Every rank learns from its own rows of the step's batch."""

    @property
    def _data_rank(self) -> int:
        return self.rank // self.layout.tp % self.layout.data_ranks

    def _gradients(self, sequences: int) -> float:
        each = sequences // self.layout.data_ranks
        own = range(self._data_rank * each, (self._data_rank + 1) * each)
        if self.settings.no_hold_gradients:
            # Each micro-batch is a step of its own, so it must have one process's sequences.
            own = range(self._data_rank, sequences, self.layout.data_ranks)
        return self._total(self._own_gradients(own)) / self.layout.data_ranks

    def _total(self, own: Tensor) -> float:
        # The ranks that split a layer all have the same loss.
        return ranks.total(own.item()) / self.layout.tp

    def _mean_loss(self, batches: Iterator[Tensor]) -> float:
        windows = torch.cat(list(batches))
        # Sharded ranks must all take the same number of passes, of the same shape.
        at_once = self.settings.batch
        padded = torch.nn.functional.pad(windows, (0, 0, 0, -len(windows) % at_once))
        targets = padded[:, 1:].clone()
        targets[len(windows) :] = _IGNORED
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        each = at_once // self.layout.data_ranks
        for first in range(self._data_rank * each, len(padded), at_once):
            own = slice(first, first + each)
            inputs = padded[own, :-1].contiguous().to(self.device)
            total += self._summed_loss(inputs, targets[own].to(self.device))
        return self._total(total) / windows[:, 1:].numel()

    def _summed_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        losses = []
        parts = (torch.split(it, self._rows) for it in (inputs, targets))
        for rows, wanted in zip(*parts, strict=True):
            with returning_loss(self.model, wanted, "sum"):
                losses.append(self.model(input_ids=rows, use_cache=False))
        return torch.stack(losses).sum()


class _Replicated(_Parallel):
    def _prepare(self) -> None:
        config = self.model.config
        self._wrapped = DistributedDataParallel(
            self.model,
            # Text alone leaves out the other towers of a multimodal model.
            find_unused_parameters=config.get_text_config() is not config,
        )
        # DDP regroups its buckets after one pass, and they decide the order of its sums. With that
        # pass spent here, a resumed run adds in the same order as an unbroken one.
        tokens = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        self._wrapped(input_ids=tokens, use_cache=False).logits.sum().backward()
        self.optimizer.zero_grad()
        settings = self.settings
        if settings.radius is not None:
            from slimstep.distributed import Radius

            assert settings.radius_start is not None and settings.radius_interval is not None
            self.radius = Radius(
                self._wrapped,
                self.optimizer,
                density=settings.radius,
                start_step=settings.radius_start,
                interval=settings.radius_interval,
            )

    def _pass(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if is_last else self._wrapped.no_sync()


class _Sharded(_Parallel):
    def _whole_model(self, source: Pretrained | None) -> Any:
        """Without memory: a preset is on the meta device, and stored weights are only mapped."""
        if source:
            return source.load_weights(self.dtype)
        config = MODELS[self.settings.model].config(self.settings.seq_len)
        with torch.device("meta"):
            return from_config(config, self.dtype)

    def _own_part(self, model: Any) -> Any:
        settings, dtype = self.settings, self.dtype
        self._vocabulary, self._hidden = model.get_input_embeddings().weight.shape
        if self.layout.tp == 1:  # The tiled product takes no DTensors.
            cpu_linear.speed_up(model, dtype, self.device)
        self._mesh = cutting.device_mesh(self.layout, self.device)
        model = cutting.own_part(model, self.layout, self._mesh)
        if settings.is_fine_tuning:
            return model.to(self.device)
        model.to_empty(device=self.device)
        torch.manual_seed(settings.seed)
        size = MODELS[settings.model]
        cutting.fill(model, first_weights(size, settings.seq_len, dtype, self.device))
        return model

    def _pass(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        # Only the replicas' sum waits. To put off the shards' too would keep whole gradients.
        if self.layout.dp > 1:
            self.model.set_requires_all_reduce(is_last or self.settings.step_in_backward)
        return contextlib.nullcontext()

    def load_whole(self, weights: dict[str, Tensor], optimizer: dict[str, Any]) -> None:
        names = {param: name for name, param in self.model.named_parameters()}
        if missing := set(names.values()) - weights.keys():
            raise ValueError(f"it lacks {min(missing)}")
        cutting.fill(self.model, weights.items())
        # It has no names, but the key in each parameter's state was made from one.
        saved = {group[ROLE_KEY]: group for group in optimizer["param_groups"]}
        roles, state = {}, {}
        for role, group in saved.items():
            by_key = {_C.parameter_key(group["seed"], name, 0): name for name in names.values()}
            for entries in filter(None, map(optimizer["state"].get, group["params"])):
                if name := by_key.get(entries["key"]):
                    roles[name], state[name] = role, entries
        self.sort_as_saved(roles)
        groups = [
            saved.get(group[ROLE_KEY], group) | {"params": [names[it] for it in group["params"]]}
            for group in self.optimizer.param_groups
        ]
        self.optimizer.load_state_dict({"state": state, "param_groups": groups})


class _Pipelined(_Sharded):
    def _prepare(self) -> None:
        index, count = self._mesh.get_local_rank("pp"), self.layout.pp
        sequences = self.settings.accumulate * self.settings.batch // self.layout.data_ranks
        self._passes = sequences // self._rows
        self._is_first, self._is_last = index == 0, index == count - 1
        # Given the shapes, a stage need not find them by a trial pass, which would use up dropout's
        # random numbers in the first step after each resume.
        shape, dtype = (self._rows, self.settings.seq_len), self.dtype
        tokens = torch.empty(shape, dtype=torch.long, device="meta")
        hidden, logits = (
            torch.empty(*shape, width, dtype=dtype, device="meta", requires_grad=True)
            for width in (self._hidden, self._vocabulary)
        )
        stage = PipelineStage(
            self.model,
            index,
            count,
            self.device,
            input_args=tokens if self._is_first else hidden,
            output_args=logits if self._is_last else hidden,
            group=self._mesh.get_group("pp"),
        )
        self.optimizer.share_grad_norm(self._mesh.get_group("pp"))
        self._schedule: Any = Schedule1F1B(stage, self._passes, self._stage_loss, scale_grads=False)

    def _stage_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, targets) / self._passes

    def _own_gradients(self, sequences: range) -> Tensor:
        """The sum of the micro-batches' losses on the last stage, and 0 on the others."""
        # The schedule takes all of a step's micro-batches at once.
        windows = next(self._batches(sequences, len(sequences))).to(self.device)
        losses: list[Tensor] = []
        # Early releases of torch always keep all of the logits.
        can_drop = "return_outputs" in inspect.signature(self._schedule.step).parameters
        self._schedule.step(
            *([windows[:, :-1].contiguous()] if self._is_first else []),
            target=windows[:, 1:] if self._is_last else None,
            losses=losses,
            **({"return_outputs": False} if can_drop else {}),
        )
        return torch.stack(losses).sum().detach() if losses else torch.zeros((), device=self.device)

    def _summed_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Forward alone needs no schedule, and torch 2.8's has no such mode."""
        group, index = self._mesh.get_group("pp"), self._mesh.get_local_rank("pp")
        total = torch.zeros((), device=self.device)
        for first in range(0, len(inputs), self._rows):
            rows = slice(first, first + self._rows)
            received = tokens = inputs[rows]
            if not self._is_first:
                received = tokens.new_empty(*tokens.shape, self._hidden, dtype=self.dtype)
                dist.recv(received, group=group, group_src=index - 1)
            output = self.model(received)
            if self._is_last:
                total += cross_entropy(output, targets[rows], "sum")
            else:
                dist.send(output.contiguous(), group=group, group_dst=index + 1)
        return total
