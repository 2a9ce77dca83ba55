"""Slim against its definition, and under gradients of any size."""

import math

import pytest
import torch
from torch import nn

import slimstep
from helpers import (
    assert_follows,
    assert_identical,
    change_error,
    error_against,
    int8_layer,
    make_params,
    noise,
    run,
    saved_and_loaded,
    tiny_llama,
)
from slimstep import _reference as reference

LR = 1e-2
every_role = pytest.mark.parametrize("role", ["matrices", "embeddings", None])


def slim(param, role=None, **options):
    group = {"params": [param]} | ({"slimstep_role": role} if role else {})
    return slimstep.Slim([group], lr=LR, **options)


def uneven(shape, seed):
    """Rows and columns of very different sizes, as real gradients have."""
    sizes = noise((shape[0], 1), 1).exp() * noise((1, shape[1]), 2).exp()
    return sizes * noise(shape, 10 + seed)


def row_steps(opt, param, gradient):
    """The RMS of each row's step, over lr."""
    before = param.detach().clone()
    param.grad = gradient.to(param)
    opt.step()
    return (param.detach() - before).square().mean(1).sqrt() / LR


@every_role
@pytest.mark.parametrize(
    "shape", [(40, 24), (700, 301), (3, 9001), (1, 5), (5, 1), (6, 3, 3, 3)], ids=str
)
def test_follows_the_reference(device, role, shape):
    (p,) = make_params([shape], device)
    model = reference.Slim(p, LR, weight_decay=0.1, role=role)
    assert error_against(model, slim(p, role, weight_decay=0.1)) < 1e-5


def test_ordinary_steps_are_the_short_definitions(device):
    (p,) = make_params([(30, 50)], device)
    opt, start = slim(p, "matrices"), p.detach().cpu().double()
    w, r, c = start, 0, uneven(p.shape, 1).double().square().mean(0)
    for t in range(1, 21):
        row_steps(opt, p, g := uneven(p.shape, t).double())
        scaled = g / (c / c.mean() + 1e-4).sqrt()
        x = scaled.square().mean(1, keepdim=True)
        r = 0.99 * r + 0.01 * x
        w = w - LR * scaled / (x.maximum(r / (1 - 0.99**t)).sqrt() + 1e-12)
        c = c + (g.square().mean(0) - c) * 0.01 / (1 - 0.99**t)
    assert change_error(p, w, start) < 1e-5


def test_vectors_get_adamw(device):
    ours, theirs = (make_params([(19,), ()], device) for _ in range(2))
    peer = torch.optim.AdamW(theirs, lr=LR, weight_decay=0.1)
    assert_follows(slimstep.Slim(ours, lr=LR, weight_decay=0.1), peer, 20, 1e-5)


def test_a_models_parameters_get_their_roles_caps(device):
    model = tiny_llama().to(device)
    opt = slimstep.Slim(model, lr=LR)
    for step in range(201):
        before = [
            p.detach().clone()
            for p in (model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight)
        ]
        for p in model.parameters():
            p.grad = noise(p.shape, step).to(p) * (1e3 if step == 200 else 1)
        opt.step()
    head, hidden = model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight
    sizes = [
        (p - it).square().mean().sqrt().item() / LR
        for p, it in zip((head, hidden), before, strict=True)
    ]
    assert sizes == pytest.approx([math.sqrt((1 - 0.99**201) / 0.01), 1], rel=1e-2)


def test_each_expert_of_a_stack_is_a_matrix_of_its_own(device):
    (stack,) = make_params([(3, 20, 9)], device)
    opt, start = slim(stack, "experts", stacked=True), stack.detach().clone()
    models = [reference.Slim(it, LR, role="experts") for it in start]
    for step in range(8):
        stack.grad = noise(stack.shape, step).to(stack)
        stack.grad[1] *= step > 2  # It gets its first token late.
        opt.step()
        for model, gradient in zip(models, stack.grad, strict=True):
            model.step(gradient)
    assert change_error(stack, torch.stack([it.weight for it in models]), start) < 1e-5


@every_role
@pytest.mark.parametrize("size", [0, 1e-30, 1e-15, 1e-6, 1e3, 1e6, 1e15])
@pytest.mark.parametrize("odd_steps", [[0], [60], range(5), range(50, 80)], ids=str)
@pytest.mark.parametrize("where", [..., (3, 7)], ids=["everywhere", "one_element"])
def test_no_gradient_freezes_it_or_breaks_the_bound(device, role, size, odd_steps, where):
    (p,) = make_params([(24, 40)], device)
    opt, model, start = slim(p, role), reference.Slim(p, LR, role=role), p.detach().clone()
    bound = min(reference.slim.CAPS[role], 10) * 1.001
    for step in range(odd_steps[-1] + 14):
        gradient = noise(p.shape, step + 5)
        gradient[where] *= size if step in odd_steps else 1
        steps = row_steps(opt, p, gradient)
        model.step(gradient)
        assert steps.max() <= bound
    # One element's row and column may stay slow, but not the matrix.
    assert steps.median() > 0.4
    assert opt.skipped_updates == 0
    assert change_error(p, model.weight, start) < 1e-3


@pytest.mark.parametrize("usual", [0, 0.1])
def test_a_spike_in_a_quiet_column_does_not_hold_the_others_back(device, usual):
    (p,) = make_params([(64, 128)], device)
    opt, model, start = slim(p), reference.Slim(p, LR), p.detach().clone()
    for step in range(203):
        gradient = noise(p.shape, step + 5)
        gradient[:, 7] *= 100 if step == 200 else usual
        steps = row_steps(opt, p, gradient)
        model.step(gradient)
    assert steps.median() > 0.6
    assert change_error(p, model.weight, start) < 1e-4


@pytest.mark.parametrize("zero_step", [0, 4])
def test_a_zero_gradient_changes_nothing_but_the_decay(device, zero_step):
    p, twin = make_params([(24, 40)], device) + make_params([(24, 40)], device)
    opt, without = run(slim(p), zero_step), run(slim(twin), zero_step)
    opt.param_groups[0]["weight_decay"] = 0.5
    row_steps(opt, p, torch.zeros(p.shape))
    torch.testing.assert_close(p, twin * (1 - 0.5 * LR))
    opt.param_groups[0]["weight_decay"] = 0
    p.data.copy_(twin)
    run(opt, 8, zero_step), run(without, 8, zero_step)
    assert_identical(p, twin)


@pytest.mark.filterwarnings("ignore:.*non-finite")
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("bad_step", [0, 3])
def test_only_a_bad_row_is_skipped_and_it_stays_out_of_the_averages(device, poison, bad_step):
    (p,) = make_params([(24, 40)], device)
    opt, start = slim(p, weight_decay=0.5), p.detach().clone()
    model = reference.Slim(p, LR, weight_decay=0.5)
    for step in range(6):
        gradient = uneven(p.shape, step)
        gradient[5, 9] = poison if step == bad_step else 1
        moved = row_steps(opt, p, gradient) > 0
        assert moved.logical_not().nonzero().flatten().tolist() == [5] * (step == bad_step)
        model.step(gradient)
    assert change_error(p, model.weight, start) < 1e-5
    assert opt.skipped_updates == 1


def test_int8_weights_follow_float_ones(device):
    layer = int8_layer((64, 700), device)
    model = reference.Slim(layer(torch.eye(700, device=device)).T, LR)
    start, opt = model.weight.clone(), slim(layer.weight)
    for step in range(10):
        layer.weight.grad = uneven((64, 700), step).to(device)
        opt.step()
        model.step(layer.weight.grad)
    assert change_error(layer(torch.eye(700, device=device)).T, model.weight, start) < 0.03


def test_a_resumed_run_remembers_its_surprises(device):
    def weights_after(resume_at):
        (p,) = make_params([(24, 40)], device)
        opt = slim(p)
        for step in range(16):
            if step == resume_at:
                saved, opt = saved_and_loaded(opt.state_dict()), slim(p)
                opt.load_state_dict(saved)
            row_steps(opt, p, noise(p.shape, step) * (1e6 if step == 0 else 1))
        return p

    assert_identical(weights_after(resume_at=5), weights_after(resume_at=None))


SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SMOLLM2 |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}


@pytest.mark.parametrize(
    ("config", "share"), [({}, 1e-3), (SMOLLM2 | {"tie_word_embeddings": True}, 1e-2)]
)
def test_its_state_is_a_sliver_of_adamws(config, share):
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):  # The default is LLaMA-7B.
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config)).bfloat16()
    report = slimstep.Slim(model).memory_report()
    assert 0 < report.state_bytes < share * report.adamw_bytes


def test_options_that_cannot_apply_are_refused():
    with pytest.raises(ValueError, match="Slim projects nothing"):
        slimstep.Slim(nn.Linear(4, 4), target_modules=["weight"])
    with pytest.raises(ValueError, match="beta2"):
        slimstep.Slim(nn.Linear(4, 4), beta2=1)
    with pytest.raises(TypeError, match="betas"):
        slimstep.Slim(nn.Linear(4, 4), betas=(0.9, 0.99))
