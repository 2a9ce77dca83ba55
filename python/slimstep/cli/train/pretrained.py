"""Opens a transformers model and its tokenizer to fine-tune them, or says why it cannot."""

import os
from dataclasses import dataclass
from typing import Any, cast

import torch

from slimstep.cli.common import cpu_linear
from slimstep.cli.common.configs import load_config, outline_of
from slimstep.cli.common.errors import CommandError, failing_as, first_line
from slimstep.cli.common.formatting import note
from slimstep.cli.common.machine import DTYPES, is_out_of_memory
from slimstep.cli.common.models import quantize
from slimstep.cli.common.quiet import quiet_transformers
from slimstep.cli.common.settings import Settings


@dataclass(frozen=True)
class Pretrained:
    """All but the weights, which wait until the run is known to fit."""

    name: str
    config: Any
    tokenizer: Any
    vocabulary: int
    hidden: int

    def load_model(self, dtype: torch.dtype, device: torch.device, int8: bool) -> torch.nn.Module:
        model = self.load_weights(dtype)
        if int8:
            quantize(model)  # Before the move, so that a GPU never holds the floats.
        cpu_linear.speed_up(model, dtype, device)
        return model.to(device)

    def load_weights(self, dtype: torch.dtype) -> torch.nn.Module:
        import transformers

        loader: Any = transformers.AutoModelForCausalLM
        try:
            with quiet_transformers():
                model, found = loader.from_pretrained(
                    self.name,
                    dtype=dtype,
                    trust_remote_code=False,
                    # Kernels from the Hub are code too, and some have no backward.
                    use_kernels=False,
                    # Its own error only points to a report, so these are named below.
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                )
        except Exception as error:  # The type depends on the file's format and on the damage.
            if is_out_of_memory(error):
                raise
            raise CommandError(
                f"cannot load the weights of {self.name}: {first_line(error)}"
            ) from None
        # transformers has drawn these at random, which would spoil the model without a word.
        if unfit := sorted(
            [*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]
        ):
            raise CommandError(
                f"the weights of {self.name} do not fit its config: {len(unfit)} missing or of "
                f"another shape, such as {unfit[0]}"
            )
        if unused := sorted(found["unexpected_keys"]):
            note(
                f"warning: {len(unused)} tensors of {self.name}, such as {unused[0]}, are no part "
                f"of {type(model).__name__}, and are neither trained nor saved"
            )
        return cast(torch.nn.Module, model)


def open_pretrained(settings: Settings) -> Pretrained:
    name = settings.model
    if os.path.isfile(name):
        raise CommandError(f"--model {name} is a file: give the folder with the model's files")
    with quiet_transformers():
        config = load_config(name)
        _require_trainable(config, settings)
        model = outline_of(config, name, DTYPES[settings.dtype])
        if settings.checkpoint_activations and not model.supports_gradient_checkpointing:
            raise CommandError(f"{type(model).__name__} does not support --checkpoint-activations")
        vocabulary, hidden = model.get_input_embeddings().weight.shape
        return Pretrained(name, config, _load_tokenizer(name), vocabulary, hidden)


def _sees_later_tokens(config: Any) -> bool:
    """transformers loads these as causal models too. They would see what they are to predict."""
    import transformers

    text = config.get_text_config()
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_encoder = is_encoder or config.model_type == "bert-generation"
    return bool(
        config.is_encoder_decoder
        or (is_encoder and not getattr(config, "is_decoder", False))
        or getattr(text, "use_bidirectional_attention", False) in (True, "all")
        or getattr(text, "is_causal", True) is False
        or getattr(text, "attn_type", None) == "bi"
    )


def _require_trainable(config: Any, settings: Settings) -> None:
    name = settings.model
    if _sees_later_tokens(config):
        raise CommandError(
            f"{name} is a {config.model_type} model that sees later tokens, and train takes "
            "causal language models only, such as GPT-2 or LLaMA"
        )
    if getattr(config, "quantization_config", None):
        raise CommandError(f"{name} is quantized: give its float version, and --int8-weights")
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if isinstance(context, int) and 0 < context < settings.seq_len:
        raise CommandError(f"--seq-len {settings.seq_len} is more than {name} takes: {context}")


def _load_tokenizer(name: str) -> Any:
    import transformers

    loader: Any = transformers.AutoTokenizer
    # The type depends on what is wrong, and on the version.
    with failing_as(f"cannot load the tokenizer of {name}", Exception):
        tokenizer = loader.from_pretrained(name, trust_remote_code=False)
    # Without the files, transformers makes one that knows its special tokens alone.
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):
        raise CommandError(f"{name} has no tokenizer: save one beside the model")
    return tokenizer
