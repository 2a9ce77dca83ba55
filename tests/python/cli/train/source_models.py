"""Tiny pretrained models, as folders with their tokenizers."""

import pytest
import torch

transformers = pytest.importorskip("transformers")


def save_source(folder, model_type, **values):
    from tokenizers import Tokenizer, models

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 16}
    config = transformers.AutoConfig.for_model(
        model_type, bos_token_id=0, eos_token_id=0, **sizes, **values
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(["<end>", "<unk>", *" 0123456789"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", unk_token="<unk>"
    ).save_pretrained(folder)


def save_sources():
    torch.manual_seed(0)
    save_source("gpt2-source", "gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    save_source("unused-source", "gpt2", add_cross_attention=True)
    llama = {"intermediate_size": 64, "num_key_value_heads": 2}
    save_source("llama-source", "llama", **llama)
    save_source("tied-source", "llama", **llama, tie_word_embeddings=True)
    save_source("dropout-source", "llama", **llama, attention_dropout=0.5)
