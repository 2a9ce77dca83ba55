"""Saving, loading and copying an optimizer."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from helpers import (
    METHODS,
    SHAPES,
    assert_identical,
    build,
    every_dtype,
    every_method,
    every_projected_method,
    make_model,
    make_params,
    params_of,
    relative_error,
    resumed,
    run,
    saved_and_loaded,
    snapshot,
    weights,
)


@every_method
@every_dtype
def test_resuming_at_any_step_gives_the_same_bits(device, method, dtype):
    shapes = [*SHAPES, (1100, 9)]  # the last is large enough for 8-bit state
    unbroken = build(method, make_params(shapes, device, dtype), weight_decay=0.1)
    restarts = []
    for stop in range(6):  # before the first step, and before, at and after a renewal
        restarts.append(resumed(unbroken, method, weight_decay=0.1))
        run(unbroken, stop + 1, start=stop)
    run(unbroken, 8, start=6)
    for stop, opt in enumerate(restarts):
        assert_identical(snapshot(run(opt, 8, start=stop)), snapshot(unbroken))


@every_projected_method
def test_stacks_resume_with_the_same_bits(device, method):
    opt = run(build(method, make_params([(3, 20, 9)], device), stacked=True), 2)
    restart = resumed(opt, method, stacked=True)
    assert_identical(snapshot(run(restart, 6, start=2)), snapshot(run(opt, 6, start=2)))


@every_method
def test_state_is_empty_until_a_step_and_then_holds_tensors_and_numbers(method):
    opt = build(method, make_params())
    assert opt.state_dict()["state"] == {}
    checkpoint = run(opt, 1).state_dict()
    assert set(checkpoint) == {"state", "param_groups"}
    assert len(checkpoint["state"]) == len(SHAPES)
    for state in checkpoint["state"].values():
        assert state["version"] == 1
        for key, value in state.items():
            assert isinstance(value, int | float) or value.dim() >= 1, key


@every_method
def test_loading_does_not_cast_the_state_to_the_weights_type(device, method):
    opt = run(build(method, make_params(SHAPES, device, torch.bfloat16), state_bits=32), 2)
    assert_identical(snapshot(resumed(opt, method, state_bits=32)), snapshot(opt))


@every_method
def test_checkpoint_on_the_cpu_loads_onto_the_parameters_device(device, method):
    source = run(build(method, make_params()), 2)
    opt = build(method, make_params(SHAPES, device))
    opt.load_state_dict(saved_and_loaded(source.state_dict()))
    expected = snapshot(source)["state"]
    torch.testing.assert_close(snapshot(opt)["state"], expected, check_device=False)
    run(opt, 3, start=2)


def test_loading_takes_the_checkpoints_options():
    opt = run(build("sketch", make_params(), lr=0.05, rank=6, scale=2.0, seed=7), 2)
    restart = resumed(opt, "random")
    assert restart.param_groups[0]["rank"] == 6
    assert_identical(snapshot(run(restart, 6, start=2)), snapshot(run(opt, 6, start=2)))


def test_options_that_the_checkpoint_lacks_keep_their_values():
    checkpoint = saved_and_loaded(run(build("random", make_params()), 2).state_dict())
    del checkpoint["param_groups"][0]["scale"]
    opt = build("random", make_params(), scale=3.0)
    opt.load_state_dict(checkpoint)
    assert opt.param_groups[0]["scale"] == 3.0


@pytest.mark.parametrize("method", ["adamw", "random"])
@pytest.mark.parametrize(
    ("saved", "wanted", "dtype"), [(32, 16, torch.bfloat16), (16, 32, torch.float32)]
)
def test_loading_converts_the_state_to_the_constructors_bits(device, method, saved, wanted, dtype):
    opt = run(build(method, make_params([(1100, 9)], device), state_bits=saved), 3)
    restart = resumed(opt, method, state_bits=wanted)
    assert restart.param_groups[0]["state_bits"] == wanted
    (before,), (after,) = opt.state.values(), restart.state.values()
    for key in ("exp_avg", "exp_avg_sq"):
        assert after[key].dtype == dtype
        assert relative_error(after[key], before[key]) < 1e-2


@every_method
def test_loading_rewinds_an_optimizer_that_has_moved_on(device, method):
    opt = run(build(method, make_params(SHAPES, device)), 2)
    checkpoint, start = saved_and_loaded(opt.state_dict()), weights(opt)
    expected = snapshot(run(opt, 5, start=2))
    opt.load_state_dict(checkpoint)
    for p, weight in zip(params_of(opt), start, strict=True):
        p.data.copy_(weight)
    assert_identical(snapshot(run(opt, 5, start=2)), expected)


@every_method
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda opt: pickle.loads(pickle.dumps(opt))],
    ids=["deepcopy", "pickle"],
)
def test_a_copy_goes_on_alone_with_the_same_bits(device, method, duplicate):
    opt = run(build(method, make_params(SHAPES, device, torch.bfloat16)), 2)
    twin, before = duplicate(opt), snapshot(opt)
    run(twin, 6, start=2)
    assert_identical(snapshot(opt), before)
    assert_identical(snapshot(run(opt, 6, start=2)), snapshot(twin))


def test_state_dict_hooks_are_called():
    opt = run(build("mini", make_params()), 1)
    calls = []
    opt.register_state_dict_post_hook(lambda *_: calls.append("saved"))
    opt.register_load_state_dict_pre_hook(lambda *_: calls.append("loading"))
    opt.register_load_state_dict_post_hook(lambda *_: calls.append("loaded"))
    opt.load_state_dict(opt.state_dict())
    assert calls == ["saved", "loading", "loaded"]


def layout(opt):
    return {
        (index, key): (value.shape, value.dtype) if torch.is_tensor(value) else type(value)
        for index, state in opt.state_dict()["state"].items()
        for key, value in state.items()
    }


@every_method
@every_dtype
def test_distributed_checkpoints_fake_step_makes_all_the_state_and_no_damage(device, method, dtype):
    model = make_model(device, dtype)
    opt = METHODS[method](model, lr=1e-2, weight_decay=0.1)
    start = weights(opt)
    get_state_dict(model, opt)
    assert_identical(weights(opt), start)
    for state in opt.state.values():
        if "update_norm" in state:
            assert (state["update_norm"] == -1).all()
        if "basis" in state:
            assert state["basis"].any()
    fake = layout(opt)
    assert fake == layout(run(opt, 5))


@every_method
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint_resumes_with_the_same_bits(device, method, tmp_path):
    def parts(model, opt):
        return dict(zip(("model", "optimizer"), get_state_dict(model, opt), strict=True))

    model = make_model(device, torch.bfloat16)
    opt = run(METHODS[method](model, lr=1e-2, seed=5), 5)
    dcp.save(parts(model, opt), checkpoint_id=tmp_path)

    new_model = make_model(device, torch.bfloat16)
    restart = METHODS[method](new_model, lr=1e-2)
    loaded = parts(new_model, restart)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(
        new_model, restart, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    assert_identical(snapshot(run(restart, 9, start=5)), snapshot(run(opt, 9, start=5)))


@every_method
def test_a_distributed_checkpoint_resumes_though_a_layer_has_had_no_gradient(method, tmp_path):
    def take_steps(model, opt, steps):
        for step in steps:
            layers = model if step >= 3 else model[:1]
            layers(torch.full((24,), 1.0 + step)).square().sum().backward()
            opt.step()
            opt.zero_grad()
        return weights(opt)

    unbroken, first, second = (
        (it, METHODS[method](it, lr=1e-2)) for it in map(make_model, ["cpu"] * 3)
    )
    take_steps(*first, range(2))
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    expected = take_steps(*unbroken, range(6))
    for resumed_run in (first, second):
        assert_identical(take_steps(*resumed_run, range(2, 6)), expected)
