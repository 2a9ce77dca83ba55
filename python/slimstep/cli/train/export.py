"""Writes a fine-tuned model beside its checkpoint, in the form that `from_pretrained` opens."""

import os
import shutil
from pathlib import Path
from typing import Any

from slimstep.cli.common.errors import CommandError, first_line
from slimstep.cli.common.quiet import quiet_transformers
from slimstep.cli.train import checkpoint
from slimstep.cli.train.interrupt import deferred_stop
from slimstep.cli.train.pretrained import Pretrained
from slimstep.cli.train.training import Training

_STAGE = "model.partial"
_CONFIG = "config.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def require_room(checkpoint_path: Path, source: str) -> None:
    """Only a model that this run has written may be replaced."""
    folder = checkpoint_path.parent
    if not os.path.isdir(folder):
        return
    if os.path.isdir(source) and folder.samefile(source):
        raise CommandError(f"{folder} is the folder of --model itself: choose another --out")
    # `files.claim` finds out whose run that is.
    if checkpoint_path.name == checkpoint.FILE_NAME and os.path.exists(checkpoint_path):
        return
    for pattern in (_CONFIG, "tokenizer.json", "tokenizer_config.json", *_WEIGHTS):
        for file in folder.glob(pattern):
            raise CommandError(f"the model would replace {file}: choose another --out")


def write_trained(training: Training, source: Pretrained, checkpoint_path: Path) -> None:
    model = training.model
    if training.layout.shards > 1:
        from slimstep.cli.train import shard_files

        # No rank has the whole model, but the checkpoint does.
        model = source.load_weights(training.dtype)
        folder = checkpoint.load(checkpoint_path).shards
        assert folder is not None
        shard_files.load_weights(model, folder)
    write_model(model, source.tokenizer, checkpoint_path.parent)


def write_model(model: Any, tokenizer: Any, folder: Path) -> None:
    stage = folder / _STAGE
    try:
        shutil.rmtree(stage, ignore_errors=True)
        _write_files(model, tokenizer, stage)
        with deferred_stop():
            _move_in(stage / "files", folder)
    except Exception as error:  # safetensors and tokenizers have their own types for a full disk.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CommandError(
            f"cannot write the model to {folder}: {first_line(cause)}; "
            "the checkpoint is whole, and --resume tries again"
        ) from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _write_files(model: Any, tokenizer: Any, stage: Path) -> None:
    import transformers

    files = stage / "files"
    files.mkdir(parents=True)
    # transformers loads sampling settings that it refuses to save, and many models have such.
    generation = model.generation_config
    blank: Any = transformers.GenerationConfig
    model.generation_config = blank()
    try:
        with quiet_transformers():
            model.save_pretrained(files)
            tokenizer.save_pretrained(files)
    finally:
        model.generation_config = generation
    generation.to_json_file(files / "generation_config.json")
    for path in filter(Path.is_file, files.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _move_in(files: Path, folder: Path) -> None:
    """The config goes first and comes last. Without it nothing opens a mix of old and new."""
    for pattern in (_CONFIG, *_WEIGHTS):
        for old in folder.glob(pattern):
            old.unlink()
    for new in sorted(files.iterdir(), key=lambda path: path.name == _CONFIG):
        if new.is_dir():
            shutil.rmtree(folder / new.name, ignore_errors=True)
        new.replace(folder / new.name)
