"""Other libraries' wrappers and models."""

import copy

import pytest
import torch

import slimstep
from helpers import METHODS, assert_identical, make_model, noise, tiny_llama, weights

transformers = pytest.importorskip("transformers")

TOKENS = torch.arange(24).view(2, 12)
SOME_METHODS = pytest.mark.parametrize("method", ["mini", "sketch", "galore8"])


def final_weights(method, prepare=lambda model, opt: (model, opt)):
    model = make_model()
    opt = METHODS[method](model, lr=1e-2)
    model, wrapped = prepare(model, opt)
    for step in range(5):
        model(noise((16, 24), step)).square().mean().backward()
        wrapped.step()
        wrapped.zero_grad()
    return weights(opt)


@SOME_METHODS
def test_accelerates_prepare_changes_nothing(method):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    assert_identical(final_weights(method, accelerator.prepare), final_weights(method))


@SOME_METHODS
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_compiled_model_takes_the_same_steps(method, in_backward):
    def compiled(model, opt):
        if in_backward:
            opt.step_in_backward()
        return torch.compile(model, backend="aot_eager"), opt

    torch.testing.assert_close(final_weights(method, compiled), final_weights(method))


def gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config), {"input_ids": TOKENS, "labels": TOKENS}


def mixture_of_experts():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    return transformers.MixtralForCausalLM(config), {"input_ids": TOKENS, "labels": TOKENS}


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config)
    batch = {"pixel_values": noise((8, 3, 32, 32), 0), "labels": torch.arange(8) % 2}
    return model.to(memory_format=torch.channels_last), batch


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")
    return peft.get_peft_model(tiny_llama(), config), {"input_ids": TOKENS, "labels": TOKENS}


@SOME_METHODS
@pytest.mark.parametrize("make", [gpt2, mixture_of_experts, resnet, lora])
def test_models_learn_and_only_their_trainable_weights_change(method, make):
    model, batch = make()
    start = copy.deepcopy(model.state_dict())
    opt = METHODS[method](model, lr=1e-2)
    losses = []
    for _ in range(15):
        (loss := model(**batch).loss).backward()
        opt.step()
        opt.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.95 * losses[0] and opt.memory_report().groups[0].projected > 0
    for name, param in model.named_parameters():
        assert param.equal(start[name]) != param.requires_grad, name


def test_the_version_is_the_installed_one():
    from importlib.metadata import version

    assert slimstep.__version__ == version("slimstep")
