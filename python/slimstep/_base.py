"""The `torch.optim.Optimizer` face that every optimizer shares."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from slimstep import _groups, _keys, _resharding
from slimstep import _torch_compat as compat
from slimstep._backward import BackwardHandle, checked_norm, checked_steps
from slimstep._native import _C
from slimstep._shards import Groups, Shards, State, dtensors_in

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


# In the first group of a state dict, since nothing may be stored outside groups and state.
_LAST_NORM = "last_grad_norm"


class Optimizer(torch.optim.Optimizer):
    """Holds the groups and the state, and lends them to the C++ optimizer for each call."""

    _preset: ClassVar[str]
    _preset_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, params: Params, **keywords: Any) -> None:
        self._start_core()
        target_modules = keywords.pop("target_modules", None)
        defaults = self._core.defaults() | self._preset_options
        defaults |= _keys.own_keywords(type(self).__name__, keywords, self._options)
        self._core.check_options(defaults, True)
        if isinstance(params, nn.Module):
            params = _groups.param_groups(params, target_modules)
        elif target_modules is not None:
            raise ValueError("target_modules needs a module, and not its parameters or groups")
        entries: Any = params if isinstance(params, Tensor | set) else list(params)
        super().__init__(entries, defaults)
        with self._lent() as lent:
            self._core.review(*lent, not isinstance(next(iter(entries)), dict))

    def _start_core(self) -> None:
        self._core = _C.Core(self._preset)
        self._options = self._core.defaults().keys()
        self._seen_keys: set[str] = set()
        self._backward: BackwardHandle | None = None
        self._shards = Shards()

    def _lent(self, stepping: bool = False) -> AbstractContextManager[tuple[Groups, State]]:
        self._shards.follow_swaps(self.param_groups)
        return self._shards.lent(self.param_groups, self.state, stepping)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_core()
        for group in self.param_groups:
            self._shards.remember(group)

    def __getstate__(self) -> dict[str, Any]:
        self._await_skip_counts()
        return super().__getstate__()

    def _check_keys(self, group: dict[str, Any]) -> None:
        _keys.refuse_unsupported(group)
        _keys.warn_about_strays(group, self._options, self._seen_keys)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check_keys(param_group)
            self._core.check_options(self.defaults | param_group, False)
            _groups.complete(param_group, self.defaults)
        super().add_param_group(param_group)
        if "param_names" in param_group:
            for param, name in zip(param_group["params"], param_group["param_names"], strict=False):
                _groups.set_name(param, name)
        self._shards.remember(param_group)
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
        with self._lent(stepping=True) as lent:
            self._core.step(*lent)
        if self._backward is not None:
            self._backward._hook_parameters(self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._core.discard_window()

    def step_in_backward(
        self, accumulation_steps: int = 1, approx_max_grad_norm: float | None = None
    ) -> BackwardHandle:
        """From now on, updates each parameter as soon as its gradient is complete, and frees that.

        A step is `accumulation_steps` backward passes, or fewer if `step()` ends it. The global
        norm is not known until backward ends, so clipping goes by the larger of the last finite
        norm and this step's norm so far.
        """
        steps, max_norm = checked_steps(accumulation_steps), checked_norm(approx_max_grad_norm)
        with self._lent() as lent:
            self._core.start_backward_mode(*lent, steps, max_norm)
        self._backward = BackwardHandle(self, steps)
        self._backward._hook_parameters(self, take_over=True)
        return self._backward

    @property
    def grad_norm(self) -> float | None:
        """The global norm, before clipping, of the last step that was taken in backward."""
        return self._core.grad_norm()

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
        with self._lent() as lent:
            sides = self._core.projections(*lent, self._shards.local(param))
        return sides[0] if len(sides) == 1 else tuple(sides)

    def memory_report(self) -> _C.MemoryReport:
        """What the state takes, or will take after a step, beside AdamW's. It prints as a table."""
        with self._lent() as lent:
            return self._core.memory_report(*lent)

    @property
    def skipped_updates(self) -> int:
        """How many (parameter, step) pairs met a gradient that was not finite."""
        with self._lent() as lent:
            return self._core.skipped_updates(*lent)

    def _await_skip_counts(self) -> None:
        """A GPU's counts arrive late, and reading them brings the state up to date."""
        if not self._core.are_skips_counted():
            with self._lent() as lent:
                self._core.skipped_updates(*lent)

    def state_dict(self) -> dict[str, Any]:
        self._await_skip_counts()
        own = self.state
        if dtensors_in(self.param_groups) or _resharding.is_asked_by_distributed_checkpoint():
            self.state = defaultdict(dict, _resharding.exported(self))
        try:
            state_dict = super().state_dict()
        finally:
            self.state = own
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
        groups, saved = self._match(state_dict)
        self._shards.follow_swaps(self.param_groups)
        last_norm = groups[0].pop(_LAST_NORM, 0.0)
        with self._shards.lent(groups, _resharding.imported(self, groups, saved)) as lent:
            state = self._core.converted(*lent, last_norm)
        self.state = defaultdict(dict, self._shards.by_parameter(state))
        if self._backward is not None:
            self.zero_grad()  # What is left of an unfinished window.
        # In place, since wrappers and schedulers hold on to the groups.
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        for post_hook in post_hooks.values():
            post_hook(self)

    def _match(self, state_dict: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[Tensor, Any]]:
        """The groups as they would be after loading, and the saved state of each parameter."""
        if missing := {"state", "param_groups"} - state_dict.keys():
            raise ValueError(f"this is not an optimizer's checkpoint: it lacks {sorted(missing)}")
        if len(state_dict["param_groups"]) != len(self.param_groups):
            raise ValueError(
                f"the checkpoint has {len(state_dict['param_groups'])} parameter groups, "
                f"but the optimizer has {len(self.param_groups)}; give it the same parameters or "
                "groups as the optimizer that was saved"
            )
        indices = {index for group in state_dict["param_groups"] for index in group["params"]}
        states = _resharding.with_original_keys(state_dict["state"], indices)
        if strays := states.keys() - indices:
            raise ValueError(
                f"the checkpoint has state for {strays.pop()!r}, which is in none of its groups"
            )
        groups: list[dict[str, Any]] = []
        saved = {}
        for group, loaded in zip(self.param_groups, state_dict["param_groups"], strict=True):
            _keys.refuse_other_method(loaded)
            names, saved_names = group.get("param_names", []), loaded.get("param_names", [])
            if names != saved_names and sorted(names) == sorted(saved_names):
                raise ValueError(f"group {len(groups)} has its parameters in another order")
            if len(loaded["params"]) != len(group["params"]):
                raise ValueError(
                    f"group {len(groups)} has {len(loaded['params'])} parameters in the "
                    f"checkpoint, but {len(group['params'])} in the optimizer"
                )
            for param, index in zip(group["params"], loaded["params"], strict=True):
                if index in states:
                    saved[param] = states[index]
            options = {
                key: copy.deepcopy(value)
                for key, value in loaded.items()
                if key != "params" and not _C.is_storage_option(key)
            }
            groups.append(group | options)
            _keys.refuse_unsupported(groups[-1])
        return groups, saved
