"""Radius (Zheng and Zhang 2025) as a communication hook of DistributedDataParallel."""

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from slimstep import _torch_compat as compat
from slimstep._int8 import Int8Weight
from slimstep._native import _C
from slimstep._optim.sampler import SPARSIFIERS
from slimstep._optimizers import AdamW, AdamW8bit
from slimstep.distributed._watchers import Deliveries, stepping_scaler

_FORMAT_VERSION = 2

if TYPE_CHECKING:
    _Bucket = Any
else:  # DDP insists on this annotation, and a torch built without distributed lacks the class.
    _Bucket = getattr(dist, "GradBucket", None)


class Radius:
    """All-reduces only the `density` share of each matrix's gradient that AdamW moves most.

    The rest waits on each rank for a dense step, which chooses the share anew: the step after
    `start_step` others, and each `interval`-th after it. Steps before those are dense too.
    A loop that has a `GradScaler` must give it as `scaler`.
    """

    def __init__(
        self,
        ddp_model: DistributedDataParallel,
        opt: torch.optim.Optimizer,
        density: float = 0.4,
        start_step: int = 200,
        interval: int = 50,
        scaler: GradScaler | None = None,
    ) -> None:
        # accelerate's wrapper does not forward hooks.
        opt = getattr(opt, "optimizer", opt)
        _check_arguments(ddp_model, opt, density, start_step, interval)
        if not isinstance(scaler, GradScaler | None):
            raise TypeError(f"scaler must be a GradScaler, but it is a {type(scaler).__name__}")
        self._optimizer = opt
        self._group = ddp_model.process_group
        # Weak, since the model's reducer holds this object where the collector cannot see it.
        self._model: Any = weakref.proxy(ddp_model)
        self._start_step, self._interval = start_step, interval
        #: The bytes that this rank has handed to all-reduce, dense steps included.
        self.bytes_sent = 0
        self._step = 0
        self._has_exchanged = False
        self._scaler, self._deliveries = scaler, Deliveries()
        # What the residuals are multiplied by. None stands for the scaler's scale at the next pass.
        self._scale: float | None = 1.0
        self._by_name: dict[str, _C.SparseMask] = {}
        # By parameter, since DDP rebuilds its buckets after the first step.
        self._masks: dict[Tensor, _C.SparseMask] = {}
        self._buffers: dict[int, tuple[list[_C.SparseMask], Tensor]] = {}
        optimized = {param for group in opt.param_groups for param in group["params"]}
        if optimized.isdisjoint(ddp_model.parameters()):
            raise ValueError("opt has none of the model's parameters")
        for name, param in ddp_model.module.named_parameters():
            if not param.requires_grad:
                continue
            if isinstance(param, Int8Weight):
                raise ValueError(f"Radius cannot rank int8 weights, such as {name!r}")
            is_sparse = param.dim() >= 2 and param in optimized
            count = param.numel()
            kept = min(max(round(density * count), 1), count) if is_sparse else count
            self._masks[param] = _C.SparseMask(count, kept, param.device)
            if kept < count:
                self._by_name[name] = self._masks[param]
        ddp_model.register_comm_hook(self, Radius._exchange)
        opt.register_step_pre_hook(self._refuse_other_scaler)
        opt.register_step_post_hook(self._after_step)
        SPARSIFIERS[ddp_model] = set(map(id, self._masks))

    def _renews_masks(self) -> bool:
        since = self._step - self._start_step
        return since >= 0 and since % self._interval == 0

    def _exchange(self, bucket: _Bucket) -> Future[Tensor]:
        if compat.is_joining(self._model):
            raise RuntimeError(
                "Radius cannot work under DDP's join(): a rank that has run out of data takes no "
                "steps, and so cannot choose the masks. Give every rank as many batches"
            )
        self._has_exchanged = True
        if bucket.index() == 0:
            self._follow_scale()
        dense: Tensor = bucket.buffer()
        share = 1 / self._group.size()
        if dense.is_sparse:
            raise ValueError("Radius takes dense gradients only")
        masks = [self._masks[param] for param in bucket.parameters()]
        gradients = _C.MaskedGradients(bucket.gradients(), masks)
        if self._renews_masks():
            self._release_residuals(bucket)
        is_dense = self._renews_masks() or self._step < self._start_step
        if is_dense:
            sent = dense.mul_(share)
        else:
            sent = self._packed_buffer(bucket, masks, gradients)
            gradients.pack(sent, share)
        self.bytes_sent += sent.nbytes

        def finish(done: Future[Any]) -> Tensor:
            done.value()  # Raises if the collective failed.
            if not is_dense:
                gradients.unpack(sent)
            return dense

        work: Any = dist.all_reduce(sent, group=self._group, async_op=True)
        future: Future[Tensor] = work.get_future().then(finish)
        return future

    def _follow_scale(self) -> None:
        """The residuals are held in the scale that the gradients have."""
        scale = 1.0 if self._scaler is None else self._scaler.get_scale()
        if scale > 0:
            if self._scale and self._scale != scale:
                for mask in self._by_name.values():
                    mask.residual.mul_(scale / self._scale)
            self._scale = scale

    def _refuse_other_scaler(self, *_: Any) -> None:
        if stepping_scaler() not in (None, self._scaler):
            raise RuntimeError(
                "a GradScaler steps this optimizer, and Radius must rescale what it holds back "
                "when the scale changes: make it with Radius(..., scaler=scaler)"
            )

    def _release_residuals(self, bucket: _Bucket) -> None:
        """Once into each gradient, though a loop that accumulates may exchange it several times."""
        due = {
            param: gradient
            for param, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True)
            if self._masks[param].residual.numel() > 0 and param not in self._deliveries
        }
        if due:
            _C.MaskedGradients([*due.values()], [self._masks[it] for it in due]).release_residuals()
            self._deliveries.add(due)

    def _packed_buffer(
        self, bucket: _Bucket, masks: list[_C.SparseMask], gradients: _C.MaskedGradients
    ) -> Tensor:
        """A CPU's is kept, since fresh pages would fault again at every step."""
        made_for, buffer = self._buffers.get(bucket.index(), (None, None))
        if buffer is None or made_for != masks:
            buffer = gradients.packed_buffer()
            if buffer.is_cpu:
                self._buffers[bucket.index()] = masks, buffer
        return buffer

    def _after_step(self, *_: Any) -> None:
        # torch.distributed.checkpoint takes a step without a backward, to make state.
        if not self._has_exchanged:
            return
        self._has_exchanged = False
        # A fused optimizer is stepped even when a GradScaler has found an overflow.
        if getattr(self._optimizer, "found_inf", None):
            return
        if self._renews_masks() and self._by_name:
            # Any other residual waits for the next dense step, and so does the mask that orders it.
            delivered = set(self._deliveries.end())
            for group in self._optimizer.param_groups:
                for param in filter(delivered.__contains__, group["params"]):
                    self._masks[param].residual.zero_()
                    if state := self._optimizer.state.get(param):
                        self._masks[param].select(_update_of(param, state, group))
            self._agree_on_masks()
        self._step += 1

    def _agree_on_masks(self) -> None:
        """Other hardware can round a score differently, and unlike elements would then be added."""
        masks = list(self._by_name.values())
        own = torch.stack([_checksum(mask.bits).to(masks[0].bits.device) for mask in masks]).sum()
        everyones = [torch.empty_like(own) for _ in range(self._group.size())]
        dist.all_gather(everyones, own, group=self._group)
        if any(other != own for other in everyones):
            for mask in masks:
                bits = mask.bits.clone()
                dist.broadcast(bits, dist.get_global_rank(self._group, 0), group=self._group)
                mask.load(bits, mask.residual)

    def state_dict(self) -> dict[str, Any]:
        """Each rank has its own. The keys keep them apart in `torch.distributed.checkpoint`."""
        self._follow_scale()
        residuals = {
            name: mask.residual if self._scale == 1 else mask.residual / (self._scale or 1)
            for name, mask in self._by_name.items()
        }
        own = {"bytes_sent": self.bytes_sent, "residuals": residuals}
        return {
            "version": _FORMAT_VERSION,
            "step": self._step,
            "world_size": self._group.size(),
            "masks": {name: mask.bits for name, mask in self._by_name.items()},
            "ranks": {str(self._group.rank()): own},
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Checks all of the checkpoint before it changes anything."""
        if state_dict.get("version", 0) > _FORMAT_VERSION:
            raise ValueError(
                f"Radius's checkpoint has format version {state_dict['version']}, which is newer "
                f"than this slimstep's {_FORMAT_VERSION}; upgrade slimstep"
            )
        if missing := self.state_dict().keys() - state_dict.keys():
            raise ValueError(f"this is not a checkpoint of Radius: it lacks {sorted(missing)}")
        if strays := state_dict["masks"].keys() ^ self._by_name.keys():
            raise ValueError(
                f"Radius's checkpoint is of another model or density: {min(strays)!r} is masked in "
                "only one of the two"
            )
        inherited = self._inherited(state_dict)
        for name, mask in self._by_name.items():
            try:
                for residual in [it["residuals"][name] for it in inherited] or [mask.residual]:
                    mask.check(state_dict["masks"][name], residual)
            except (KeyError, ValueError) as error:
                raise ValueError(f"Radius's checkpoint does not fit {name!r}: {error}") from None
        step = int(state_dict["step"])
        bytes_sent = int(inherited[0]["bytes_sent"]) if inherited else 0

        # Only the residuals' mean over the ranks is ever used, and this keeps it.
        scale = self._group.size() / state_dict["world_size"]
        for name, mask in self._by_name.items():
            residual = torch.zeros_like(mask.residual)
            for entry in inherited:
                residual.add_(entry["residuals"][name].to(residual.device), alpha=scale)
            mask.load(state_dict["masks"][name], residual)
        self._step, self.bytes_sent, self._has_exchanged = step, bytes_sent, False
        # Version 1 stored the residuals in the scale that the run's scaler then had.
        self._scale = None if state_dict["version"] == 1 else 1.0
        self._deliveries.end()

    def _inherited(self, state_dict: Mapping[str, Any]) -> list[Any]:
        rank, saved_size = self._group.rank(), state_dict["world_size"]
        ranks = [str(old) for old in range(rank, saved_size, self._group.size())]
        if missing := [old for old in ranks if old not in state_dict["ranks"]]:
            raise ValueError(
                f"rank {rank} needs the residuals of rank {', '.join(missing)} of {saved_size}, "
                "which Radius's checkpoint lacks. Save every rank's state_dict(), and at another "
                "world size merge their 'ranks'"
            )
        return [state_dict["ranks"][old] for old in ranks]


def _checksum(bits: Tensor) -> Tensor:
    return torch.arange(1, len(bits) + 1, device=bits.device).mul_(bits).sum()


def _update_of(param: Tensor, state: dict[str, Any], group: dict[str, Any]) -> "_C.AdamWUpdate":
    beta1, beta2 = group["betas"]
    if group.get("amsgrad"):
        state = state | {"exp_avg_sq": state["max_exp_avg_sq"]}
    numbers = beta1, beta2, group["eps"], group["weight_decay"]
    return _C.AdamWUpdate(param, state, *map(float, numbers))


def _check_arguments(model: Any, opt: Any, density: Any, start_step: Any, interval: Any) -> None:
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(
            f"ddp_model must be a DistributedDataParallel, but it is a {type(model).__name__}"
        )
    if not isinstance(opt, AdamW | AdamW8bit | torch.optim.AdamW):
        raise TypeError(
            "Radius ranks elements by AdamW's moments, so opt must be slimstep's AdamW or "
            f"AdamW8bit, or torch's AdamW, but it is a {type(opt).__name__}"
        )
    complaint = f"density must be a number above 0, at most 1, but it is {density!r}"
    if not isinstance(density, int | float) or isinstance(density, bool):
        raise TypeError(complaint)
    if not 0 < density <= 1:
        raise ValueError(complaint)
    for name, value, least in (("start_step", start_step, 0), ("interval", interval, 1)):
        complaint = f"{name} must be an integer, at least {least}, but it is {value!r}"
        if not isinstance(value, int) or isinstance(value, bool):
            raise TypeError(complaint)
        if value < least:
            raise ValueError(complaint)
