"""Stacks of experts in int8."""

import copy

import pytest
import torch

import slimstep
from helpers import METHODS, assert_identical, every_method, relative_error, saved_and_loaded
from slimstep._int8 import Int8Weight

transformers = pytest.importorskip("transformers")

TOKENS = torch.arange(48).view(4, 12)


def mixture(implementation=None):
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=64,
        hidden_size=256,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=4,
        experts_implementation=implementation,
    )
    return slimstep.quantize_weights(transformers.MixtralForCausalLM(config))


def stacks(model):
    return [p for p in model.parameters() if p.dim() == 3]


def train(model, opt, steps):
    for _ in range(steps):
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        opt.step()
        opt.zero_grad()
    return loss.item()


@pytest.mark.parametrize("implementation", [None, "eager", "batched_mm"])
def test_the_loss_and_gradients_are_those_of_the_decoded_stacks(implementation):
    model = mixture(implementation)
    twin = slimstep.dequantize_weights(copy.deepcopy(model))
    assert [type(p) for p in stacks(model)] == [Int8Weight] * 2
    for it in (model, twin):
        it(TOKENS, labels=TOKENS).loss.backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-5


@pytest.mark.parametrize("implementation", [None, "eager"])
def test_no_floats_of_a_stack_are_saved_for_backward(implementation):
    model, saved = mixture(implementation), []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        model(TOKENS)
    shapes = {frozenset(p.shape[1:]) for p in stacks(model)}
    floats = [it for it in saved if type(it) is torch.Tensor and it.is_floating_point()]
    assert not [it for it in floats if it.dim() == 3 and frozenset(it.shape[1:]) in shapes]


@every_method
def test_each_expert_steps_as_floats_would_and_the_run_resumes(method):
    model, other = mixture(), mixture()
    twin = slimstep.dequantize_weights(copy.deepcopy(model))
    opt, fresh, expected = (METHODS[method](it, lr=1e-2) for it in (model, other, twin))
    start = [p.detach() + 0 for p in stacks(model)]
    train(model, opt, 1), train(twin, expected, 1)
    for ours, theirs, first in zip(stacks(model), stacks(twin), start, strict=True):
        # Stochastic rounding errs by under half a level in the mean square.
        assert (ours - theirs).square().mean().sqrt() < ours.ranges[..., 0].max() / 2
        assert relative_error(ours - first, theirs - first) < 0.25

    other.load_state_dict(saved_and_loaded(model.state_dict()))
    fresh.load_state_dict(saved_and_loaded(opt.state_dict()))
    assert train(other, fresh, 5) == train(model, opt, 5)
    assert_identical(*([p + 0 for p in stacks(it)] for it in (other, model)))


def test_8_bit_state_needs_rows_of_whole_groups_and_is_otherwise_16_bit():
    model = mixture()
    opt = slimstep.AdamW8bit(model)
    train(model, opt, 1)
    types = {p.shape[-1]: opt.state[p]["exp_avg"].dtype for p in stacks(model)}
    assert types == {256: torch.int8, 48: torch.bfloat16}
