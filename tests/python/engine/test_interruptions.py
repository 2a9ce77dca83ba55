"""A step that ends in an exception loses nothing."""

import signal

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import assert_identical, build, make_params, run, weights


class SecondSolve(TorchDispatchMode):
    """Calls `action` inside a step, when it comes to its second parameter's basis."""

    def __init__(self, action):
        super().__init__()
        self.action, self.solves = action, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.solves += "eigh" in str(func)
        if self.solves == 2 and "eigh" in str(func):
            self.action()
        return func(*args, **(kwargs or {}))


def run_out_of_memory():
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("step", [0, 3])
def test_a_renewal_that_runs_out_of_memory_can_be_tried_again(step):
    opt = run(build("galore", make_params()), step)
    before = weights(opt)
    with pytest.raises(torch.OutOfMemoryError), SecondSolve(run_out_of_memory):
        run(opt, step + 1, step)
    assert_identical(weights(opt), before)
    assert_identical(weights(run(opt, 8, step)), weights(run(build("galore", make_params()), 8)))


def test_ctrl_c_during_the_first_step_keeps_the_state():
    params = make_params([(300, 300)] * 4)
    opt = build("galore", params, svd_method="exact")
    for p in params:
        p.grad = p.detach().clone()

    def interrupt(number, frame):
        # Only once the step is over: the first Python code to run then is a tensor's hash.
        if not params[-1].equal(params[-1].grad):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3, 1e-3)
        with pytest.raises(KeyboardInterrupt):
            opt.step()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert [opt.state[p].get("step") for p in params] == [1] * 4
