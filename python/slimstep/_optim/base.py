"""The `torch.optim.Optimizer` face that every optimizer shares."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from slimstep import _torch_compat as compat
from slimstep._native import _C
from slimstep._optim import grouping, keys, loading, resharding
from slimstep._optim.backward import BackwardHandle, checked_norm, checked_steps
from slimstep._optim.plain import make_plain
from slimstep._optim.shards import Groups, Shards, State, dtensors_in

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
        make_plain(keywords, self._options)
        defaults |= keys.own_keywords(type(self).__name__, keywords, self._options)
        self._core.check_options(defaults)
        if isinstance(params, nn.Module):
            params = grouping.param_groups(params, target_modules)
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
        keys.refuse_unsupported(group)
        keys.translate(group, self._options, is_complete=True)
        keys.warn_about_strays(group, self._options, self._seen_keys)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            make_plain(param_group, self._options)
            keys.translate(param_group, self._options, is_complete=False)
            self._check_keys(param_group)
            self._core.check_options(self.defaults | param_group)
            grouping.complete(param_group, self.defaults)
        super().add_param_group(param_group)
        if "param_names" in param_group:
            for param, name in zip(param_group["params"], param_group["param_names"], strict=False):
                grouping.set_name(param, name)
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
        if dtensors_in(self.param_groups) or resharding.is_asked_by_distributed_checkpoint():
            if own:  # A distributed checkpoint must have every key that a new optimizer asks for.
                with self._lent() as lent:
                    self._core.make_missing_states(*lent)
            self.state = defaultdict(dict, resharding.exported(self))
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
        self._shards.follow_swaps(self.param_groups)
        groups, saved = loading.matched(self.param_groups, state_dict)
        last_norm = groups[0].pop(_LAST_NORM, 0.0)
        with self._shards.lent(groups, resharding.imported(self, groups, saved)) as lent:
            state = self._core.converted(*lent, last_norm)
        self.state = defaultdict(dict, self._shards.by_parameter(state))
        if self._backward is not None:
            self.zero_grad()  # What is left of an unfinished window.
        loading.take_groups(self, groups)
        for group in self.param_groups:
            self._shards.remember(group)
        for post_hook in post_hooks.values():
            post_hook(self)
