"""The loss that never holds all the logits."""

import pytest
import torch

from helpers import allocated_peak, relative_error
from slimstep.cli.common import loss

transformers = pytest.importorskip("transformers")

TOKENS = torch.randint(2000, (3, 50), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 2000, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}
# What each does after its head: nothing, a soft cap, a scale, and a bias.
KINDS = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 0.1, "head_dim": 8},
    "granite": {"logits_scaling": 0.1},
    "phi": {},
}


@pytest.fixture(autouse=True)
def seven_tokens_at_once(monkeypatch):
    monkeypatch.setattr(loss, "MOST_LOGITS", 7 * 2000)


def model_of(kind, dtype):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def chunked(model, reduction="mean"):
    with loss.returning_loss(model, TOKENS.roll(1), reduction):
        return model(input_ids=TOKENS)


def whole(model, reduction="mean"):
    return loss.cross_entropy(model(input_ids=TOKENS).logits, TOKENS.roll(1), reduction)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_gives_the_models_own_loss_and_gradients_without_all_its_logits(kind, dtype):
    model = model_of(kind, dtype)
    for reduction in ("mean", "sum"):
        expected = whole(model, reduction).item()
        assert chunked(model, reduction).item() == pytest.approx(expected, rel=1e-5)
    ours, theirs = (torch.autograd.grad(it(model), model.parameters()) for it in (chunked, whole))
    flat = [torch.cat([part.flatten() for part in it]) for it in (ours, theirs)]
    assert relative_error(*flat) < (1e-5 if dtype == torch.float32 else 2e-2)
    assert allocated_peak(lambda: chunked(model).backward()) < TOKENS.numel() * 2000 * 4


def test_logits_that_a_model_changes_in_another_way_are_computed_whole():
    model = model_of("llama", torch.float32)
    forward = model.forward

    def with_a_mask(**inputs):
        output = forward(**inputs)
        output.logits = output.logits.masked_fill(torch.arange(2000) % 2 == 0, -3.0)
        return output

    model.forward = with_a_mask
    assert chunked(model).item() == pytest.approx(whole(model).item(), rel=1e-6)


def test_the_chunks_gradients_are_added_up_in_place(monkeypatch):
    monkeypatch.setattr(loss, "MOST_LOGITS", 2 * 2048)
    head = torch.nn.Linear(256, 2048, bias=False, dtype=torch.bfloat16)
    logits = loss.Logits(torch.randn(1, 8, 256).bfloat16(), head)
    targets = torch.zeros(1, 8, dtype=torch.long)
    peak = allocated_peak(lambda: logits.loss(targets, "mean").backward())
    assert 2 * head.weight.nbytes <= peak < 2.5 * head.weight.nbytes
