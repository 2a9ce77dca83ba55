"""A saved LLaMA and its tokenizer, small enough for a framework's recipe to run in a test."""

import json
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

RECIPES = Path(__file__).parents[2] / "examples/frameworks"


def save_tiny_model(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["<pad>", "<s>", "</s>", "<unk>"])
    words.train_from_iterator([(RECIPES / "sums.jsonl").read_text()], trainer)
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=["input_ids", "attention_mask"], **special
    ).save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def check_trainer_runs(unbroken, resumed, state_key):
    """Both ended at step 20. The state is ours, the loss fell, and resuming changed no bit."""
    ends = [Path(it, "checkpoint-20") for it in (unbroken, resumed)]
    states = torch.load(ends[0] / "optimizer.pt")["state"].values()
    assert sum(state_key in it and "key" in it for it in states) >= 14
    history = json.loads((ends[0] / "trainer_state.json").read_text())["log_history"]
    losses = [it["loss"] for it in history if "loss" in it]
    assert losses[-1] < 0.8 * losses[0]
    assert not Path(resumed, "checkpoint-10").exists()
    weights = (safetensors.torch.load_file(it / "model.safetensors") for it in ends)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
