"""Radius on two ranks."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import (
    Net,
    all_reduces,
    assert_same_on_all_ranks,
    batch,
    load,
    loss_of,
    own_part,
    save,
    train,
    weights_of,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import slimstep
from helpers import assert_identical, change_error, noise, saved_and_loaded
from slimstep import _reference as reference
from slimstep.distributed import Radius

OPTIMIZERS = {
    "ours": lambda model: slimstep.AdamW(model.parameters(), lr=1e-2, weight_decay=0.5),
    "8bit": lambda model: slimstep.AdamW8bit(model.parameters(), lr=1e-2, min_8bit_size=0),
    "torch": lambda model: torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.5),
}
every_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS)
SHAPE = {"width": 64, "inners": (130, 70)}


def started(kind="ours", dtype=torch.float32, group=None, **options):
    net = Net(dtype=dtype, **SHAPE)
    model = DistributedDataParallel(net, bucket_cap_mb=0.03, process_group=group)
    opt = OPTIMIZERS[kind](model)
    return model, opt, Radius(model, opt, **{"start_step": 2, "interval": 4, **options})


def assert_same_changes(actual, expected, start, tolerance):
    for name in expected:
        assert change_error(actual[name], expected[name], start[name]) < tolerance, name


def bits_of(mask, param):
    return reference.mask_values(mask, param.numel()).view(param.shape)


def largest_updates(p, opt, density):
    state, group = opt.state[p], opt.param_groups[0]
    moments = state["exp_avg"], state["exp_avg_sq"]
    options = group["betas"], group["eps"], group["weight_decay"]
    sizes = reference.update_sizes(p, moments, float(state["step"]), *options).flatten()
    chosen = sizes.argsort(descending=True, stable=True)[: round(density * p.numel())]
    return torch.zeros_like(sizes, dtype=torch.bool).index_fill(0, chosen, True).view(p.shape)


@pytest.mark.parametrize("kind", ["ours", "torch"])
def test_follows_the_definition(kind):
    model, opt, radius = started(kind)
    local = Net(**SHAPE)
    residuals = {name: torch.zeros_like(p) for name, p in local.named_parameters()}
    for step in range(12):
        local.load_state_dict(model.module.state_dict())
        for net in (model, local):
            net.zero_grad()
            inputs, targets = batch(step, **own_part())
            loss_of(net(inputs), targets).backward()
        masks = radius.state_dict()["masks"]
        for (name, p), ours in zip(local.named_parameters(), model.parameters(), strict=True):
            sent = p.grad
            if step in (2, 6, 10):
                sent, residuals[name] = sent + residuals[name], torch.zeros_like(p)
            elif step > 2 and p.dim() == 2:
                kept = bits_of(masks[name], p)
                sent, residuals[name] = sent * kept, residuals[name] + sent * ~kept
            dist.all_reduce(sent)
            torch.testing.assert_close(ours.grad, sent / 2)
        opt.step()
        for name, p in model.module.named_parameters():
            if step in (2, 6, 10) and p.dim() == 2:
                kept = bits_of(masks[name], p)
                # Two scores at the threshold may swap by rounding.
                assert (kept != largest_updates(p, opt, 0.4)).sum() <= 2


@every_optimizer
def test_density_1_is_plain_ddp(kind):
    model, opt, _ = started(kind, density=1)
    plain = DistributedDataParallel(Net(**SHAPE))
    start = weights_of(plain)
    expected = weights_of(train(plain, OPTIMIZERS[kind](plain), **own_part()))
    assert_same_changes(weights_of(train(model, opt, **own_part())), expected, start, 1e-5)


def test_a_sparse_step_sends_at_most_42_percent_and_all_bytes_are_counted():
    model, opt, radius = started()
    dense = sum(p.nbytes for p in model.parameters())
    by_step = []
    for step in range(8):
        with all_reduces() as sizes:
            train(model, opt, step + 1, step, **own_part())
        by_step.append(sum(sizes))
    assert [step for step, sent in enumerate(by_step) if sent == dense] == [0, 1, 2, 6]
    assert 0.4 * dense < by_step[3] == by_step[7] <= 0.42 * dense
    assert radius.bytes_sent == sum(by_step)


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("through", ["torch.save", "dcp"])
def test_replicas_stay_equal_and_a_resumed_run_has_the_same_bits(kind, dtype, through, folder):
    run, resumed = started(kind, dtype), started(kind, dtype)
    train(*run[:2], 5, **own_part())
    if through == "dcp":
        save(*run[:2], folder / "model")
        dcp.save(run[2].state_dict(), checkpoint_id=folder / "radius")
        state = resumed[2].state_dict()
        dcp.load(state, checkpoint_id=folder / "radius")
        resumed[2].load_state_dict(state)
        load(*resumed[:2], folder / "model")
    else:
        for part, old in zip(resumed, run, strict=True):
            part.load_state_dict(saved_and_loaded(old.state_dict()))
    expected = weights_of(train(*run[:2], start=5, **own_part()))
    assert_identical(weights_of(train(*resumed[:2], start=5, **own_part())), expected)
    assert resumed[2].bytes_sent == run[2].bytes_sent
    assert_same_on_all_ranks((expected, run[2].state_dict()["masks"]))


def test_residuals_move_to_another_world_size():
    run = started()
    train(*run[:2], 5, **own_part())
    states = [None, None]
    dist.all_gather_object(states, run[2].state_dict())
    alone = started(group=dist.new_subgroups(1)[0])
    with pytest.raises(ValueError, match="needs the residuals of rank 1 of 2"):
        alone[2].load_state_dict(states[0])
    alone[2].load_state_dict(states[0] | {"ranks": states[0]["ranks"] | states[1]["ranks"]})
    for part, old in zip(alone[:2], run, strict=False):
        part.load_state_dict(old.state_dict())
    start = weights_of(run[0])
    expected = weights_of(train(*run[:2], start=5, **own_part()))
    assert_same_changes(weights_of(train(*alone[:2], start=5)), expected, start, 1e-3)


def test_accumulation_under_no_sync_equals_the_larger_batch():
    model, opt, radius = started()
    start = weights_of(model)
    for step in range(10):
        halves = [batch(step, 2 * dist.get_rank() + half, 4) for half in range(2)]
        with model.no_sync():
            (loss_of(model(halves[0][0]), halves[0][1]) / 2).backward()
        (loss_of(model(halves[1][0]), halves[1][1]) / 2).backward()
        opt.step()
        opt.zero_grad()
    other = started()
    expected = weights_of(train(*other[:2], **own_part()))
    assert_same_changes(weights_of(model), expected, start, 1e-3)
    assert radius.bytes_sent == other[2].bytes_sent


@every_optimizer
def test_a_channels_last_weight_keeps_its_largest_updates(kind):
    def kept_positions(memory_format):
        torch.manual_seed(0)
        net = nn.Conv2d(5, 7, 3, bias=False).to(memory_format=memory_format)
        model = DistributedDataParallel(net, gradient_as_bucket_view=True)
        opt = OPTIMIZERS[kind](model)
        Radius(model, opt, start_step=2)
        for step in range(4):
            opt.zero_grad()
            model(noise((2, 5, 6, 6), step)).square().sum().backward()
            opt.step()
        return net.weight.grad != 0

    expected = kept_positions(torch.contiguous_format)
    assert expected.sum() == 126
    assert (kept_positions(torch.channels_last) != expected).sum() <= 4


@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_a_non_finite_gradient_stays_out_of_the_residual():
    model, opt, radius = started()
    train(model, opt, 3, **own_part())
    (model(batch(0)[0]).sum() * (math.nan if dist.get_rank() else 1)).backward()
    opt.step()
    opt.zero_grad()
    skipped = opt.skipped_updates
    train(model, opt, start=4, **own_part())
    assert opt.skipped_updates == skipped > 0


def test_an_overflow_that_a_fused_optimizer_skips_chooses_no_masks():
    model = DistributedDataParallel(Net(**SHAPE))
    opt = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu")
    radius = Radius(model, opt, start_step=0, scaler=scaler)
    for factor in (math.inf, 1):
        inputs, targets = batch(0, **own_part())
        scaler.scale(loss_of(model(inputs), targets) * factor).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    p = model.module.head.weight
    kept = bits_of(radius.state_dict()["masks"]["head.weight"], p)
    assert radius.state_dict()["step"] == 1
    assert (kept != largest_updates(p, opt, 0.4)).sum() < 0.02 * p.numel()


def delivered(kind, loop, **options):
    """The gradients of step 6, which is dense and delivers what three steps have held back."""
    run = model, opt, _ = started(kind, **options)
    for group in opt.param_groups:
        group["lr"] = 0.0
    for step in range(7):
        opt.zero_grad()
        inputs, targets = batch(step, **own_part())
        loop(run, step, lambda: loss_of(model(inputs), targets))  # noqa: B023
    return {name: p.grad for name, p in model.named_parameters()}


def plain_step(run, step, loss):
    loss().backward()
    run[1].step()


@pytest.mark.parametrize("kind", ["ours", "torch"])
@pytest.mark.parametrize("is_resumed", [False, True])
def test_the_residual_follows_a_grad_scalers_scale(kind, is_resumed):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

    def scaled_step(run, step, loss):
        if is_resumed and step == 5:
            saved = saved_and_loaded(run[2].state_dict())
            scaler.load_state_dict(scaler.state_dict() | {"scale": 2.0})
            run[2].load_state_dict(saved)
        scaler.scale(loss()).backward()
        scaler.step(run[1])
        scaler.update(scaler.get_scale() * (4 if step % 2 else 0.5))

    actual = delivered(kind, scaled_step, scaler=scaler)
    torch.testing.assert_close(actual, delivered(kind, plain_step))
    with pytest.raises(RuntimeError, match="GradScaler.*scaler=scaler"):
        delivered(kind, scaled_step)


@pytest.mark.filterwarnings("ignore:.*non-finite")
@pytest.mark.parametrize("how", ["dropped", "zeroed", "accumulated"])
def test_a_dense_step_delivers_the_residual_once_however_often_it_is_exchanged(how):
    def disturbed_step(run, step, loss):
        if step == 6:
            (loss() * (0 if how == "accumulated" else math.inf)).backward()
            if how != "accumulated":
                run[0].zero_grad(set_to_none=how == "dropped")
        plain_step(run, step, loss)

    torch.testing.assert_close(delivered("ours", disturbed_step), delivered("ours", plain_step))


def test_a_parameter_that_a_dense_step_does_not_use_keeps_its_residual():
    model = DistributedDataParallel(Net(**SHAPE), find_unused_parameters=True)
    opt = OPTIMIZERS["ours"](model)
    radius = Radius(model, opt, start_step=0, interval=3)
    train(model, opt, 3, **own_part())
    before = copy.deepcopy(radius.state_dict()["ranks"][str(dist.get_rank())]["residuals"])
    model.module.blocks["1"].forward = lambda x: x
    train(model, opt, 4, 3, **own_part())
    after = radius.state_dict()["ranks"][str(dist.get_rank())]["residuals"]
    assert after["blocks.1.up.weight"].any() and not after["blocks.0.up.weight"].any()
    assert_identical(after["blocks.1.up.weight"], before["blocks.1.up.weight"])


def test_the_sampler_refuses_radius_whichever_comes_first():
    model = DistributedDataParallel(Net())
    sampler = slimstep.AdaptiveSampler(model, theta=1)
    Radius(model, OPTIMIZERS["ours"](model))
    for use in (sampler.observe, lambda: slimstep.AdaptiveSampler(model.module, theta=1)):
        with pytest.raises(ValueError, match="Radius"):
            use()


def test_ranks_whose_scores_differ_still_get_the_same_masks():
    model, opt, radius = started()
    train(model, opt, 2, **own_part())
    opt.state[model.module.head.weight]["exp_avg"][dist.get_rank()] += 100
    train(model, opt, 3, 2, **own_part())
    assert_same_on_all_ranks(radius.state_dict()["masks"])


def test_uneven_inputs_are_refused():
    model, opt, _ = started()
    with pytest.raises(RuntimeError, match="join"), model.join():
        train(model, opt, 1, **own_part())


def test_a_bad_checkpoint_changes_nothing():
    model, opt, radius = started()
    train(model, opt, 5, **own_part())
    before = copy.deepcopy(radius.state_dict())
    cut_off = copy.deepcopy(started()[2].state_dict())
    cut_off["ranks"][str(dist.get_rank())]["residuals"]["head.weight"] = torch.zeros(3)
    for state, message in [
        (started(density=0.2)[2].state_dict(), "this density keeps"),
        (started(density=1)[2].state_dict(), "another model or density"),
        (before | {"version": 3}, "upgrade slimstep"),
        (opt.state_dict(), "not a checkpoint of Radius"),
        (cut_off, "'head.weight': its residual is for another shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            radius.load_state_dict(state)
    assert_identical(radius.state_dict(), before)


def test_bad_arguments_are_named():
    model = DistributedDataParallel(Net())
    opt = OPTIMIZERS["ours"](model)
    for changes, error, message in [
        ({"ddp_model": model.module}, TypeError, "DistributedDataParallel"),
        ({"opt": slimstep.APOLLOMini(model)}, TypeError, "APOLLOMini"),
        ({"opt": OPTIMIZERS["ours"](Net())}, ValueError, "none of the model's"),
        ({"density": 40}, ValueError, "density must be"),
        ({"density": "0.4"}, TypeError, "density must be"),
        ({"interval": 0}, ValueError, "interval must be"),
        ({"start_step": 0.2}, TypeError, "start_step must be"),
    ]:
        with pytest.raises(error, match=message):
            Radius(**{"ddp_model": model, "opt": opt, **changes})
