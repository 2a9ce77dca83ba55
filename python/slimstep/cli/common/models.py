"""The LLaMA sizes that the commands know, and how to build one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import slimstep
from slimstep.cli.common import cpu_linear
from slimstep.cli.common.errors import failing_as


@dataclass(frozen=True)
class Llama:
    hidden: int
    feed_forward: int
    heads: int
    layers: int
    # Texts are read as bytes, but the presets keep LLaMA's vocabulary so that their
    # parameter counts and memory match the published ones.
    vocabulary: int = 32_000

    def layer_matrices(self) -> list[tuple[int, int]]:
        """The shapes of one layer's linear weights: attention's four, then gate, up and down."""
        hidden, wide = self.hidden, self.feed_forward
        return [(hidden, hidden)] * 4 + [(wide, hidden)] * 2 + [(hidden, wide)]

    def config(self, seq_len: int) -> Any:
        import transformers

        return transformers.AutoConfig.for_model(
            "llama",
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=self.feed_forward,
            num_attention_heads=self.heads,
            num_hidden_layers=self.layers,
            max_position_embeddings=seq_len,
            tie_word_embeddings=False,
            use_cache=False,
        )


MODELS = {
    "small": Llama(128, 344, heads=4, layers=2, vocabulary=256),
    "llama-60m": Llama(512, 1376, heads=8, layers=8),
    "llama-130m": Llama(768, 2048, heads=12, layers=12),
    "llama-350m": Llama(1024, 2736, heads=16, layers=24),
    "llama-1b": Llama(2048, 5461, heads=32, layers=24),
    "llama-7b": Llama(4096, 11008, heads=32, layers=32),
    "llama-13b": Llama(5120, 13824, heads=40, layers=40),
}


def from_config(config: Any, dtype: torch.dtype) -> torch.nn.Module:
    import transformers

    build: Callable[..., torch.nn.Module] = transformers.AutoModelForCausalLM.from_config
    return build(config, dtype=dtype, trust_remote_code=False)


def build_model(
    size: Llama, seq_len: int, dtype: torch.dtype, device: torch.device, int8: bool = False
) -> torch.nn.Module:
    """A freshly initialised LLaMA, drawn from torch's global generator."""
    config = size.config(seq_len)
    # Built in place: converting afterwards would hold an fp32 copy, and round the rotary tables.
    with torch.device("meta") if int8 else device:
        model = from_config(config, dtype)
    if int8:
        _initialize(slimstep.quantize_weights(model).to_empty(device=device))
    cpu_linear.speed_up(model, dtype, device)
    return model


def first_weights(
    size: Llama, seq_len: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters and buffers that `build_model` would draw, with one in memory at a time."""
    with torch.device("meta"):
        model: Any = from_config(size.config(seq_len), dtype)
    # The body and then the head are each drawn twice: by torch's constructors, and for good by
    # transformers. The first draws move the generator on.
    for prefix, part in model.named_children():
        for module in part.modules():
            if hasattr(module, "reset_parameters"):
                module.to_empty(device=device, recurse=False).reset_parameters()
                module.to_empty(device="meta", recurse=False)
        for path, module in part.named_modules(prefix=prefix):
            model._init_weights(module.to_empty(device=device, recurse=False))
            yield from module.named_parameters(path, recurse=False)
            yield from module.named_buffers(path, recurse=False)
            module.to_empty(device="meta", recurse=False)


def quantize(model: torch.nn.Module) -> torch.nn.Module:
    with failing_as("--int8-weights does not apply", ValueError):
        return slimstep.quantize_weights(model)


def checkpointing_method() -> str:
    """The name of the method that turns activation checkpointing on. transformers changed it."""
    import transformers

    name = "activation_checkpointing_enable"
    return name if hasattr(transformers.PreTrainedModel, name) else "gradient_checkpointing_enable"


def _initialize(model: Any) -> None:
    """Draws and quantizes one layer at a time, so that the float model never exists."""
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()
