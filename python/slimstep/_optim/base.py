"""The `torch.optim.Optimizer` face that every optimizer shares."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from slimstep import _torch_compat as compat
from slimstep._native import _C
from slimstep._optim import finding, foreign_keys, grouping, loading, resharding
from slimstep._optim.backward import BackwardHandle, checked_flag, checked_norm, checked_steps
from slimstep._optim.parts import Lent, LocalParts, dtensors_in
from slimstep._optim.plain import make_plain
from slimstep._optim.swaps import Original

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


# In the first group of a state dict, since nothing may be stored outside groups and state.
_LAST_NORM = "last_grad_norm"


def _sum_over(group: "dist.ProcessGroup", values: Tensor) -> None:
    dist.all_reduce(values, group=group)


class Optimizer(torch.optim.Optimizer):
    """Holds the groups and the state, and lends them to the engine for each call."""

    _preset: ClassVar[str]
    _preset_options: ClassVar[dict[str, Any]] = {}
    _uses_roles: ClassVar[bool] = False  # For more than choosing what is projected.
    _found: finding.Found

    def __init__(self, params: Params, **keywords: Any) -> None:
        self._start_core()
        target_modules = keywords.pop("target_modules", None)
        defaults = self._core.defaults() | self._preset_options
        make_plain(keywords, self._options)
        defaults |= foreign_keys.own_keywords(type(self).__name__, keywords, self._options)
        self._core.check_options(defaults)
        self._core.max_grad_norm = defaults.pop("max_grad_norm")
        if isinstance(params, nn.Module):
            params = grouping.param_groups(params, target_modules)
        elif target_modules is not None:
            raise ValueError("target_modules needs a module, and not its parameters or groups")
        entries: Any = params if isinstance(params, Tensor | set) else list(params)
        given = (
            [] if isinstance(entries, Tensor) else [it for it in entries if isinstance(it, dict)]
        )
        is_sorted = any(map(finding.says_what_to_project, given)) or keywords.get("stacked")
        super().__init__(entries, defaults)
        tensors = [param for group in self.param_groups for param in group["params"]]
        has_use_for_roles = self._uses_roles or ("rank" in defaults and keywords.get("rank", 1))
        # A lone tensor is one of a layer-wise scheme, which has chosen what to project.
        if has_use_for_roles and not is_sorted and len(tensors) > 1:
            self._found = finding.find_roles(self.param_groups)
        lent = self._lent()
        has_unknown = any(it.dim() > 1 and id(it) not in self._core.found_roles for it in tensors)
        self._core.review(lent, has_unknown and not given)

    def _start_core(self) -> None:
        self._core = _C.Core(self._preset)
        self._options = self._core.defaults().keys()
        self._seen_keys: set[str] = set()
        self._backward: BackwardHandle | None = None
        self._parts = LocalParts()
        self._originals: dict[int, Original] = {}
        self._found = []

    def _lent(self) -> Lent:
        for group in self.param_groups:
            if original := self._originals.get(id(group)):
                original.follow()
            # ZeroRedundancyOptimizer puts it there, and later a checkpoint's.
            if "max_grad_norm" in group and self._core.max_grad_norm is not None:
                group["max_grad_norm"] = self._core.max_grad_norm
        if self._found:
            self._found = finding.refreshed(self._found, self.param_groups)
            self._core.found_roles = finding.by_id(self._found, self.param_groups, self.state)
        return self.param_groups, self.state, self._parts.of(self.param_groups)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        self._start_core()
        self._core.max_grad_norm = state.pop("max_grad_norm", None)
        super().__setstate__(state)
        for group in self.param_groups:
            self._originals[id(group)] = Original(group)

    def __getstate__(self) -> dict[str, Any]:
        self._await_skip_counts()
        pickled = super().__getstate__() | {"max_grad_norm": self._core.max_grad_norm}
        pickled["_found"] = self._found
        if not dtensors_in(self.param_groups):
            # As a state dict has it, since torch.save refuses to see one memory as two types.
            stepped = [
                group | {"params": list(filter(self.state.get, group["params"]))}
                for group in self.param_groups
            ]
            stored = self._core.stored((stepped, self.state, {}), resharding.to_dtensors)
            pickled["state"] = defaultdict(dict, self.state | stored)
        return pickled

    def _check_keys(self, group: dict[str, Any]) -> None:
        foreign_keys.refuse_unsupported(group)
        foreign_keys.translate(group, self._options, is_complete=True)
        foreign_keys.warn_about_strays(group, self._options, self._seen_keys)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As torch's. The group may have any of the constructor's options."""
        if isinstance(param_group, dict):
            is_sorted = finding.says_what_to_project(param_group)
            make_plain(param_group, self._options)
            foreign_keys.translate(param_group, self._options, is_complete=False)
            self._check_keys(param_group)
            self._core.check_options(self.defaults | param_group)
            limits = {self._core.max_grad_norm, param_group.get("max_grad_norm")} - {None}
            if len(limits) > 1:
                raise ValueError(f"max_grad_norm must be the same in all groups, and not {limits}")
            grouping.complete(param_group, self.defaults)
        super().add_param_group(param_group)
        if "param_names" in param_group:
            for param, name in zip(param_group["params"], param_group["param_names"], strict=False):
                grouping.set_name(param, name)
        self._originals[id(param_group)] = Original(param_group)
        if self._found:
            new = [] if is_sorted else finding.find_roles(self.param_groups)[-1]
            self._found = [*self._found[: len(self.param_groups) - 1], new]
        if self._backward is not None:
            self._backward._hook_parameters(self)

    @compat.disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            self._check_keys(group)
        lent = self._lent()
        with self._parts.with_gradients():
            self._core.step(lent)
        if self._backward is not None:
            self._backward._hook_parameters(self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's. When stepping in backward, it also drops an unfinished accumulation."""
        super().zero_grad(set_to_none)
        self._core.discard_window()

    def step_in_backward(
        self,
        accumulation_steps: int = 1,
        approx_max_grad_norm: float | None = None,
        hold_gradients: bool = True,
    ) -> BackwardHandle:
        """From now on, updates each parameter as soon as its gradient is complete, and frees that.

        A step is `accumulation_steps` backward passes, or fewer if `step()` ends it. The global
        norm is not known until backward ends, so clipping goes by the larger of the last finite
        norm and this step's norm so far. Its limit is `approx_max_grad_norm`, or else the
        constructor's `max_grad_norm`.

        With `hold_gradients=False`, no gradient outlasts its backward pass. GaLore sums its
        projection, and all else takes a step in each pass, at `lr / sqrt(accumulation_steps)`.
        """
        steps, max_norm = checked_steps(accumulation_steps), checked_norm(approx_max_grad_norm)
        self._core.start_backward_mode(self._lent(), steps, max_norm, checked_flag(hold_gradients))
        self._backward = BackwardHandle(self, steps, hold_gradients)
        self._backward._hook_parameters(self, take_over=True)
        return self._backward

    @property
    def max_grad_norm(self) -> float | None:
        """A step scales the gradients of all groups so that their common norm is at most this."""
        in_groups = (group.get("max_grad_norm") for group in self.param_groups)
        return self._core.max_grad_norm or next(filter(None, in_groups), None)

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        option = {"max_grad_norm": limit}
        make_plain(option, option.keys())
        self._core.check_options(option)
        self._core.max_grad_norm = option["max_grad_norm"]
        for group in self.param_groups:
            group.pop("max_grad_norm", None)

    @property
    def grad_norm(self) -> float | None:
        """The norm, before clipping, of the last step with `max_grad_norm` or in backward."""
        return self._core.grad_norm()

    def share_grad_norm(self, group: "dist.ProcessGroup") -> None:
        """Has `max_grad_norm` go by the norm over all optimizers in `group`, whose ranks train
        different parameters, as a pipeline's stages do. All of them must then step together."""
        self._core.sum_norm_with(partial(_sum_over, group))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # GradScaler asks for this, and it is the first that an optimizer sees of one.
            if name == compat.GRAD_SCALER_QUESTION and self._backward is not None:
                raise RuntimeError(
                    "step_in_backward cannot work with a GradScaler, and weights have already "
                    "changed by scaled gradients. Start again from a checkpoint, in bfloat16, "
                    "which needs no scaler, or without step_in_backward."
                )
            return object.__getattribute__(self, name)

    def projection(self, param: Tensor) -> Any:
        """The P of the parameter's last step, in fp32: reduced side × rank. `(P, Q)` if full."""
        lent = self._lent()
        part = lent[2].get(id(param))
        sides = self._core.projections(lent, param if part is None else part.weights)
        return sides[0] if len(sides) == 1 else tuple(sides)

    def memory_report(self) -> _C.MemoryReport:
        """What the state takes, or will take after a step, beside AdamW's. It prints as a table."""
        return self._core.memory_report(self._lent())

    @property
    def skipped_updates(self) -> int:
        """How many (parameter, step) pairs met a gradient that was not finite."""
        return self._core.skipped_updates(self._lent())

    def _await_skip_counts(self) -> None:
        """A GPU's counts arrive late, and reading them brings the state up to date."""
        if not self._core.are_skips_counted():
            self._core.skipped_updates(self._lent())

    def state_dict(self) -> dict[str, Any]:
        """Only tensors and plain values. It shares its tensors with the optimizer."""
        self._await_skip_counts()
        own = self.state
        if any(own.values()):
            self.state = defaultdict(dict, self._core.stored(self._lent(), resharding.to_dtensors))
        try:
            state_dict = super().state_dict()
        finally:
            self.state = own
        for group in state_dict["param_groups"]:
            make_plain(group, group.keys())
        if self._backward is not None:
            state_dict["param_groups"][0][_LAST_NORM] = self._core.last_finite_grad_norm()
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks all of the checkpoint before it changes anything."""
        # torch's own version would cast every tensor to its parameter's type.
        state_dict = dict(state_dict)
        pre_hooks, post_hooks = compat.load_hooks(self)
        for pre_hook in pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        own, state, parts = self._lent()
        groups, saved = loading.matched(self._core, own, state_dict)
        last_norm = groups[0].pop(_LAST_NORM, 0.0)
        self._core.found_roles = finding.by_id(self._found, groups, saved)
        state = self._core.converted((groups, state, parts), saved, resharding.to_local, last_norm)
        self.state = defaultdict(dict, state)
        if self._backward is not None:
            self.zero_grad()  # What is left of an unfinished window.
        loading.take_groups(self, groups)
        for group in self.param_groups:
            self._originals[id(group)] = Original(group)
        for post_hook in post_hooks.values():
            post_hook(self)
