"""Stepping in backward, beside the ordinary loop."""

import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import slimstep
from helpers import (
    METHODS,
    assert_identical,
    change_error,
    every_method,
    make_model,
    noise,
    params_of,
    saved_and_loaded,
    weights,
)


class Tangle(nn.Module):
    """Tied weights, a layer that runs twice, one that only some batches use, and an unused one."""

    def __init__(self, device, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(30, 24), nn.Linear(24, 30)
        self.head.weight = self.embed.weight
        self.shared, self.sometimes, self.unused = (nn.Linear(24, 24) for _ in range(3))
        self.reentrant = reentrant
        self.to(device)

    def forward(self, batch):
        tokens = (noise((64,), batch) * 1000).long().remainder(30).to(self.head.bias.device)
        x = self.embed(tokens)
        for _ in range(2):
            if self.reentrant is None:
                x = self.block(x)
            else:
                x = checkpoint(self.block, x, use_reentrant=self.reentrant)
        if batch % 3 == 0:
            x = self.sometimes(x)
        return nn.functional.cross_entropy(self.head(x), tokens.roll(1))

    def block(self, x):
        return x + self.shared(x).tanh()


def train(model, opt, windows, first_batch=0):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.8)
    batch = first_batch
    for window in windows:
        for _ in range(window):
            model(batch).backward()
            batch += 1
        opt.step()
        opt.zero_grad()
        scheduler.step()
    return opt


def loss_of(model, batch=0):
    return model(noise((16, 24), batch).to(model[0].weight)).square().mean()


def gradients(model):
    """Those that are held. A step may leave a marker on the smallest parameter until step()."""
    return [name for name, p in model.named_parameters() if p.grad is not None and not p.grad.name]


@every_method
@pytest.mark.parametrize("windows", [[1] * 7, [3, 3, 3, 3, 3, 2]], ids=["single", "accumulated"])
@pytest.mark.parametrize("reentrant", [None, False], ids=["plain", "checkpointed"])
def test_gives_the_ordinary_loops_weights(device, method, windows, reentrant):
    ordinary, model = Tangle(device), Tangle(device, reentrant)
    opt = METHODS[method](model, lr=1e-2, weight_decay=0.1)
    start = weights(opt)
    opt.step_in_backward(windows[0])
    train(model, opt, windows)
    expected = train(ordinary, METHODS[method](ordinary, lr=1e-2, weight_decay=0.1), windows)
    for ours, theirs, first in zip(weights(opt), weights(expected), start, strict=True):
        assert ours.equal(theirs) or change_error(ours, theirs, first) < 1e-3
    assert not model.unused.weight.ne(Tangle(device).unused.weight).any()


@pytest.mark.parametrize("steps", [1, 3])
def test_step_and_zero_grad_may_be_left_out(steps):
    kept, model = Tangle("cpu"), Tangle("cpu")
    opts = [METHODS["galore"](it, lr=1e-2) for it in (kept, model)]
    for opt in opts:
        opt.step_in_backward(steps)
    for batch in range(9):
        kept(batch).backward()
        model(batch).backward()
        if (batch + 1) % steps == 0:
            opts[0].step()
            opts[0].zero_grad()
    assert opts[1].state[model.shared.weight]["step"] == 9 // steps
    assert_identical(weights(opts[1]), weights(opts[0]))


@every_method
def test_each_gradient_is_freed_before_the_next_layers_exists(method):
    model = make_model()
    opt = METHODS[method](model, lr=1e-2)
    opt.step_in_backward()
    seen = []
    model[0].weight.register_hook(lambda grad: seen.append(model[2].weight.grad))
    loss_of(model).backward()
    assert seen == [None] and not gradients(model)


@pytest.mark.parametrize(
    ("method", "frees"), [("galore", True), ("adafactor", True), ("mini", False)]
)
def test_galore_accumulates_without_its_gradients_except_when_it_renews(method, frees):
    model = make_model()
    opt = METHODS[method](model, lr=1e-2)
    opt.step_in_backward(2)
    held = []
    for step in range(4):
        loss_of(model, step).backward()
        held.append(model[0].weight.grad is not None)
        loss_of(model, step + 10).backward()
        assert not gradients(model)
    assert held == [True, not frees, not frees, True]


def test_report_counts_the_gradients_that_are_held():
    def held(method, steps):
        opt = METHODS[method](nn.Sequential(*(nn.Linear(50, 50, bias=False) for _ in range(4))))
        if steps:
            opt.step_in_backward(steps)
        report = opt.memory_report()
        assert "gradients" in str(report)
        return report.gradient_bytes, report.renewal_gradient_bytes

    one = 50 * 50 * 4
    assert held("mini", None) == held("mini", 2) == (4 * one, 4 * one)
    assert held("mini", 1) == held("galore", 1) == (one, one)
    assert held("galore", 2) == (one + 4 * 50 * 4 * 4, 4 * one)


def test_remove_loses_nothing_of_an_unfinished_window():
    ordinary, model = Tangle("cpu"), Tangle("cpu")
    opt = METHODS["galore"](model, lr=1e-2)
    start = weights(opt)
    handle = opt.step_in_backward(3)
    for batch in range(5):
        model(batch).backward()
    handle.remove()
    model(5).backward()
    assert model.shared.weight.grad is not None
    opt.step()
    expected = METHODS["galore"](ordinary, lr=1e-2)
    for batch in range(6):
        ordinary(batch).backward()
        if batch % 3 == 2:
            expected.step()
            expected.zero_grad()
    assert change_error(weights(opt)[0], weights(expected)[0], start[0]) < 1e-3
    with pytest.raises(RuntimeError, match="removed"):
        handle.accumulation_steps = 2


def test_zero_grad_drops_an_unfinished_window_and_its_length_can_change():
    model = make_model()
    opt = METHODS["galore"](model)
    handle = opt.step_in_backward()
    loss_of(model).backward()
    handle.accumulation_steps = 2
    before = weights(opt)
    loss_of(model).backward()
    opt.zero_grad()
    opt.step()
    loss_of(model).backward()
    assert_identical(weights(opt), before)
    loss_of(model).backward()
    assert opt.state[model[0].weight]["step"] == handle.accumulation_steps == 2


def test_a_nan_in_one_micro_batch_skips_galores_step():
    model = make_model()
    opt = METHODS["galore"](model)
    handle = opt.step_in_backward()
    loss_of(model).backward()
    handle.accumulation_steps = 2
    before = weights(opt)
    (loss_of(model) * math.nan).backward()
    with pytest.warns(UserWarning, match="non-finite"):
        loss_of(model).backward()
    assert_identical(weights(opt), before)
    assert opt.skipped_updates == 4 and math.isnan(opt.grad_norm)


def test_parameters_that_are_added_or_unfrozen_later_are_hooked():
    model = make_model()
    model[0].bias.requires_grad_(False)
    opt = slimstep.AdamW(model[0].parameters())
    opt.step_in_backward()
    opt.add_param_group({"params": model[2].parameters()})
    model[0].bias.requires_grad_(True)
    loss_of(model).backward()
    assert [opt.state[p]["step"] for p in model.parameters()] == [1] * 4
    assert not gradients(model)


def test_a_dropped_optimizer_stops_and_a_newer_one_takes_over():
    model = make_model()
    old, new = slimstep.AdamW(model), slimstep.AdamW(model)
    handle = old.step_in_backward()
    new.step_in_backward()
    for leave in (old.step, handle.remove):
        leave()
        loss_of(model).backward()
    assert not old.state and new.state[model[0].weight]["step"] == 2
    del new
    gc.collect()
    loss_of(model).backward()
    assert len(gradients(model)) == 4


def test_a_copy_of_the_model_is_not_stepped():
    model = make_model()
    opt = slimstep.AdamW(model)
    opt.step_in_backward()
    twin = copy.deepcopy(model)
    loss_of(twin).backward()
    assert len(gradients(twin)) == 4 and not opt.state


def first_moments_after(sizes, max_norm, device="cpu"):
    """With β1 = 0, M is the last clipped gradient. The second parameter's arrives first."""
    params = [nn.Parameter(torch.zeros(1, device=device)) for _ in range(2)]
    opt = slimstep.AdamW(params, betas=(0.0, 0.9))
    opt.step_in_backward(approx_max_grad_norm=max_norm)
    for late, early in sizes:
        (params[0] * late + params[1] * early).sum().backward()
    return [opt.state[p]["exp_avg"].item() for p in params], opt.grad_norm


@pytest.mark.parametrize(
    ("sizes", "clipped", "norm"),
    [
        ([(0.3, 0.4)], [0.3, 0.4], 0.5),
        ([(3, 4)], [3 / 5, 4 / 4], 5),
        ([(6, 8), (3, 4)], [3 / 10, 4 / 10], 5),
        ([(1.2, 1.6), (3, 4)], [3 / 5, 4 / 4], 5),
        ([(6, 8), (1, math.inf), (3, 4)], [3 / 10, 4 / 10], 5),
    ],
)
@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_clipping_goes_by_the_last_finite_norm_or_the_norm_so_far(device, sizes, clipped, norm):
    assert first_moments_after(sizes, 1, device) == (
        pytest.approx(clipped, 1e-5),
        pytest.approx(norm),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_grad_norm_is_the_global_norm(device, dtype):
    params = [nn.Parameter(noise(shape, 0).to(device, dtype)) for shape in [(90, 101), (), (0, 3)]]
    opt = slimstep.AdamW(params)
    assert opt.grad_norm is None
    expected = math.sqrt(sum(p.double().square().sum().item() for p in params))
    opt.step_in_backward()
    sum((p * p.detach()).sum() for p in params).backward()
    opt.step()
    assert opt.grad_norm == pytest.approx(expected, 1e-5)


def test_galores_accumulated_norm_is_close_for_unrelated_micro_batches():
    p = nn.Parameter(torch.zeros(200, 100))
    opt = METHODS["galore"]([{"params": [p]}])
    opt.step_in_backward(3)
    for batch in range(6):
        (p * noise(p.shape, batch)).sum().backward()
    expected = sum(noise(p.shape, batch) for batch in range(3, 6)).norm().item()
    assert opt.grad_norm == pytest.approx(expected, 0.02)


@pytest.mark.parametrize("method", ["mini", "galore8"])
def test_resumes_with_the_same_bits_while_clipping(method):
    def start():
        model = Tangle("cpu")
        opt = METHODS[method](model, lr=1e-2)
        opt.step_in_backward(2, approx_max_grad_norm=0.1)
        return model, opt

    (model, opt), (other, fresh) = start(), start()
    for batch in range(4):
        model(batch).backward()
    other.load_state_dict(model.state_dict())
    fresh.load_state_dict(saved_and_loaded(opt.state_dict()))
    for batch in range(4, 10):
        model(batch).backward()
        other(batch).backward()
    assert_identical(weights(fresh), weights(opt))


def test_reentrant_checkpointing_works_while_each_weight_has_one_segment():
    def final(reentrant):
        model = make_model()
        opt = slimstep.AdamW(model)
        opt.step_in_backward(2)
        for batch in range(6):
            x = noise((16, 24), batch).requires_grad_()
            for layer in model:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            x.square().mean().backward()
        assert opt.state[model[0].weight]["step"] == 3
        return weights(opt)

    assert_identical(final(True), final(False))


@pytest.mark.parametrize(("steps", "has_changed"), [(1, True), (3, False)])
def test_a_gradient_that_arrives_twice_raises(steps, has_changed):
    model = Tangle("cpu", reentrant=True)
    opt = slimstep.AdamW(model)
    opt.step_in_backward(steps)
    with pytest.raises(RuntimeError, match=r"shared.*use_reentrant=False") as error:
        model(1).backward()
    assert ("already changed" in str(error.value)) == has_changed == bool(opt.state)


def test_a_grad_scaler_raises():
    model = make_model()
    opt, scaler = slimstep.AdamW(model), torch.amp.GradScaler("cpu")
    assert not hasattr(opt, "_step_supports_amp_scaling")
    opt.step_in_backward()
    scaler.scale(loss_of(model)).backward()
    with pytest.raises(RuntimeError, match=r"GradScaler.*already changed.*bfloat16"):
        scaler.step(opt)


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_ddp_raises_before_any_update(one_rank, wrapped_first):
    model = make_model()
    opt = slimstep.AdamW(model)
    before = weights(opt)
    if not wrapped_first:
        opt.step_in_backward()
    wrapped = nn.parallel.DistributedDataParallel(model)
    with pytest.raises(RuntimeError, match="DDP"):
        if wrapped_first:
            opt.step_in_backward()
        else:
            wrapped(noise((4, 24), 0)).sum().backward()
    assert_identical(weights(opt), before)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("accumulation_steps", 0, ValueError),
        ("accumulation_steps", 1.5, TypeError),
        ("approx_max_grad_norm", 0, ValueError),
        ("approx_max_grad_norm", math.nan, ValueError),
        ("approx_max_grad_norm", "1", TypeError),
    ],
)
def test_bad_arguments_are_named_and_start_nothing(name, value, error):
    model = make_model()
    opt = slimstep.AdamW(model)
    with pytest.raises(error, match=name):
        opt.step_in_backward(**{name: value})
    loss_of(model).backward()
    assert all(p.grad is not None for p in params_of(opt))


def test_a_model_that_has_stepped_in_backward_can_be_freed():
    model = make_model()
    opt = slimstep.AdamW(model)
    opt.step_in_backward()
    loss_of(model).backward()
    weight = weakref.ref(model[0].weight)
    del model, opt
    gc.collect()
    assert weight() is None


@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_too_many_skips_in_a_row_raise(device, late_flags):
    model = make_model(device)
    opt = slimstep.APOLLOMini(model, max_consecutive_skips=3)
    opt.step_in_backward()
    with pytest.raises(RuntimeError, match="max_consecutive_skips"):
        for _ in range(10):
            (loss_of(model) * math.nan).backward()


@pytest.mark.parametrize("moved", [False, True])
def test_int8_weights_step_as_soon_as_their_gradient_is_there(moved):
    model = make_model()
    opt = slimstep.AdamW(model)
    opt.step_in_backward()
    seen = []
    model[0].weight.register_hook(lambda grad: seen.append(model[2].weight in opt.state))
    slimstep.quantize_weights(model)
    loss_of(model.bfloat16() if moved else model).backward()
    assert seen == [True]
