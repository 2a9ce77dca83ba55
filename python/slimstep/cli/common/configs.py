"""Finds the model that `--model` names, and builds it without memory."""

import copy
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from slimstep.cli.common.errors import CommandError, failing_as
from slimstep.cli.common.models import MODELS, Llama, from_config


@dataclass(frozen=True)
class Gpt:
    """A GPT of about 12 · layers · hidden² parameters, which can be planned but not trained."""

    hidden: int
    heads: int
    layers: int

    def config(self, seq_len: int) -> Any:
        import transformers

        # Nemotron has GPT's layer norms and two-matrix feed-forward under LLaMA's names.
        return transformers.AutoConfig.for_model(
            "nemotron",
            vocab_size=51_200,
            hidden_size=self.hidden,
            intermediate_size=4 * self.hidden,
            hidden_act="gelu",
            num_attention_heads=self.heads,
            num_key_value_heads=self.heads,
            num_hidden_layers=self.layers,
            max_position_embeddings=seq_len,
            tie_word_embeddings=False,
        )


PRESETS: dict[str, Llama | Gpt] = {
    **MODELS,
    "gpt-22b": Gpt(6144, heads=48, layers=48),
    "gpt-175b": Gpt(12288, heads=96, layers=96),
    "gpt-1t": Gpt(25600, heads=160, layers=128),
}


def outline(name: str, seq_len: int, dtype: torch.dtype) -> Any:
    """On the meta device. `name` is a preset, a config file, its folder or a name on the Hub."""
    config = PRESETS[name].config(seq_len) if name in PRESETS else load_config(name, PRESETS)
    return outline_of(config, name, dtype)


def outline_of(config: Any, name: str, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(config)
    # A config's values reach the model's code unchecked.
    with failing_as(f"cannot build a causal language model from {name}", Exception):
        config.use_cache = config.get_text_config().use_cache = False
        with torch.device("meta"):
            return from_config(config, dtype)


def load_config(name: str, presets: Collection[str] = MODELS) -> Any:
    """`presets` are the names that the command would have taken."""
    import transformers

    unknown = f"--model {name} is not a preset ({', '.join(presets)}), a file or a folder"
    is_local = os.path.exists(name)
    if not is_local and name in PRESETS:
        raise CommandError(f"--model {name} is a preset of slimstep plan only")
    # The Hub is slow to say no, most of all without a network, so spare it the obvious slips.
    if not is_local and re.match(r"llama-|gpt-[^/]*$|[./~]|.*\.json$", name):
        raise CommandError(unknown)
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise CommandError(f"{name} has no config.json")
    cause = f"cannot read {name}" if is_local else f"{unknown}, and transformers says"
    with failing_as(cause, Exception):  # The type depends on what is wrong, and on the version.
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
