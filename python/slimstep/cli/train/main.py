"""The command `slimstep train`."""

import argparse
import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from slimstep._free_memory import free_bytes
from slimstep.cli.common import files, launch, layout, machine, plot, ranks
from slimstep.cli.common.command import Outcome, flag_of, given_flags
from slimstep.cli.common.errors import CommandError, require_train_extra
from slimstep.cli.common.formatting import note
from slimstep.cli.common.layout import RankLayout
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.common.progress import training_progress
from slimstep.cli.common.rescue import Saver
from slimstep.cli.common.settings import Settings
from slimstep.cli.train import chart, checkpoint, export, preflight, summary
from slimstep.cli.train.checkpoint import CHECKPOINT_SECONDS, Checkpoint
from slimstep.cli.train.flags import add_arguments as add_arguments
from slimstep.cli.train.interrupt import deferred_stop
from slimstep.cli.train.pretrained import Pretrained, open_pretrained
from slimstep.cli.train.text import Corpus, load_corpus
from slimstep.cli.train.tokens import Tokenized
from slimstep.cli.train.training import Training


@dataclass
class _Ending:
    """How the run ended. The loop's figures are None if it had no step left to take."""

    saved_to: Path | None = None
    stop_signal: int | None = None
    loss: float | None = None
    tokens_per_second: float | None = None
    validation_loss: float | None = None
    model_folder: Path | None = None
    plot: str | None = None


def run(args: argparse.Namespace) -> Outcome:
    require_train_extra()
    place, sizes = launch.current(), given_flags(args, asdict(layout.ONE_RANK))
    layout.require_launch(sizes, args.radius is not None, place, args.arguments)
    if args.plot and place.rank == 0:
        plot.require_drawable(Path(args.plot))
    device = machine.own_device(args.device, place)
    running_on = machine.describe(device)
    # Read before a checkpoint is loaded, since the prediction counts its tensors too.
    free = None if args.no_memory_check else free_bytes(device)
    if free is not None and device.type == "cpu":
        free //= place.local_size
    resumed = _checkpoint_to_resume(args)
    resumed_from = resumed.path if resumed else None
    destination = Path(args.out) / checkpoint.FILE_NAME if args.out else resumed_from
    if place.size > place.local_size and not destination:
        raise CommandError("a run on several machines needs --out, on a file system that all share")
    spread = layout.choose(sizes, place.size, resumed.layout if resumed else None)
    settings = _settings(args, resumed, spread)
    source = open_pretrained(settings) if settings.is_fine_tuning else None
    layout.require_supported(spread, settings, source.config if source else None)
    if source and destination:
        export.require_room(destination, source.name)
    recipe = OPTIMIZERS[settings.optimizer]
    settings = settings.completed_from(recipe, source.hidden if source else None)
    # Before the text, since a large one takes minutes to tokenize.
    preflight.require_fit(settings, free, source, device.type == "cpu", spread)
    corpus = _corpus(settings, source, resumed)
    # The small model has little to gain, and would lose most time to the page faults.
    if device.type == "cpu" and settings.model != "small":
        machine.return_freed_memory()

    with contextlib.ExitStack() as held:
        start: Callable[..., Training] = Training
        # Radius needs a process group, even where a run with it goes on in one process.
        if spread.size > 1 or settings.radius is not None:
            held.enter_context(ranks.joined(place, device))
            _require_one_run(settings, spread, corpus, resumed)
            # torch's parallel APIs take seconds to import.
            from slimstep.cli.train import parallel

            start = parallel.start
        if destination:
            held.enter_context(files.claim(destination, resumed_from))
        training = start(settings.with_absolute_paths(), recipe, corpus, device, source, spread)
        if resumed:
            resumed.move_into(training)
        _announce(training, running_on, resumed)
        ending = _train(training, destination)
        if ending.stop_signal is None:
            ending.validation_loss = training.validation_loss()
            _require_finite(ending.validation_loss, training)
        if args.plot and ranks.is_first():
            draw = partial(chart.figure, training.settings, training.losses, ending.validation_loss)
            ending.plot = plot.save_or_warn(str(Path(args.plot)), draw)
        if source and (saved := ending.saved_to) and ending.stop_signal is None:
            ending.model_folder = saved.parent
            ranks.by_first(lambda: export.write_trained(training, source, saved))
        return _outcome(training, ending)


def _require_one_run(
    settings: Settings, spread: RankLayout, corpus: Corpus, resumed: Checkpoint | None
) -> None:
    """Each machine has its own command line and files. Their paths may differ."""
    own = asdict(settings) | asdict(spread) | {"text": corpus.digest, "valid_text": None}
    own |= {"resume": resumed and resumed.step}
    own |= {"model": None} if settings.is_fine_tuning else {}
    first, *others = ranks.gather(own)
    for rank, other in enumerate(others, 1):
        if flags := [flag_of(name) for name in first if other[name] != first[name]]:
            raise CommandError(f"ranks 0 and {rank} differ in {', '.join(flags)}")


def _checkpoint_to_resume(args: argparse.Namespace) -> Checkpoint | None:
    if args.resume is None:
        return None
    source = args.out if args.resume is True else args.resume
    if source is None:
        raise CommandError("--resume needs the run's folder, after it or as --out")
    return checkpoint.load(Path(source))


def _settings(args: argparse.Namespace, resumed: Checkpoint | None, spread: RankLayout) -> Settings:
    given = given_flags(args, asdict(Settings()))
    settings = resumed.settings.resumed_with(given) if resumed else Settings(**given)
    if not (spread.can_step_in_backward or args.step_in_backward or args.no_hold_gradients):
        # Saved ones were there to spare memory, and no flag turns them off.
        settings = replace(settings, step_in_backward=False, no_hold_gradients=False)
    if settings.radius is None and {"radius_start", "radius_interval"} & given.keys():
        raise CommandError("--radius-start and --radius-interval need --radius")
    if settings.field is not None and not (settings.text or settings.valid_text):
        raise CommandError("--field needs a file of JSON Lines, as --text")
    if resumed and settings.steps < resumed.step:
        raise CommandError(
            f"cannot resume with --steps {settings.steps}: {resumed.path} is at step {resumed.step}"
        )
    if resumed and os.path.isabs(settings.model) and not os.path.exists(settings.model):
        raise CommandError(
            f"cannot resume: {settings.model} is gone; give its new place as --model"
        )
    return settings


def _corpus(settings: Settings, source: Pretrained | None, resumed: Checkpoint | None) -> Corpus:
    encoder = Tokenized(source.tokenizer, source.vocabulary) if source else None
    corpus = load_corpus(
        settings.text, settings.valid_text, settings.seq_len, settings.field, encoder
    )
    if resumed and corpus.digest != resumed.text_digest:
        texts = " or ".join(
            filter(None, [settings.text or "the built-in text", settings.valid_text])
        )
        raise CommandError(
            f"cannot resume: {texts} is not the text that {resumed.path} was run on"
            + (f", or {source.name} has another tokenizer" if source else "")
        )
    return corpus


def _announce(training: Training, running_on: str, resumed: Checkpoint | None) -> None:
    settings = training.settings
    rank = "" if settings.rank is None else f", rank {settings.rank}"
    rest = f" ({settings.embedding_lr:g} for embeddings)" * (settings.embedding_lr != settings.lr)
    clipped = f", clipped to {settings.max_grad_norm:g}" if settings.max_grad_norm else ""
    int8 = ", linear layers in int8" if settings.int8_weights else ""
    count = f"{training.parameter_count:,} {settings.dtype} parameters"
    note(f"Model      {settings.model}, {count}{int8}")
    note(f"Optimizer  {settings.optimizer}, lr {settings.lr:g}{rest}{rank}{clipped}")
    note(f"Text       {settings.text or 'built in'}, {len(training.corpus.train):,} tokens")
    note(f"Device     {running_on}")
    if (spread := training.layout).size > 1:
        rows = spread.micro_batch(settings)
        note(f"Ranks      {spread.size}, as {spread.flags()}, with micro-batches of {rows}")
    if settings.radius is not None:
        note(
            f"Radius     density {settings.radius:g} after step {settings.radius_start}, "
            f"and one dense step in {settings.radius_interval}"
        )
    if resumed:
        note(f"Resuming   {resumed.path} after step {resumed.step}")
        if settings.steps != resumed.settings.steps:
            note(
                f"The run was planned for {resumed.settings.steps} steps; from here the learning "
                f"rate follows the schedule for {settings.steps}."
            )


def _train(training: Training, destination: Path | None) -> _Ending:
    settings, first_step, batch_size = training.settings, training.step, training.batch_size
    first_token = batch_size.tokens
    ending = _Ending()
    saver = Saver(lambda path: checkpoint.save(training, path), destination, checkpoint.FILE_NAME)
    # A fine-tuned model is what the run is for. A preset without --out is a trial.
    is_kept = destination is not None or settings.is_fine_tuning
    started = last_saved = time.perf_counter()
    with deferred_stop() as stop:
        with training_progress(first_step, settings.steps) as show:
            for loss in training.remaining_steps():
                _require_finite(loss, training)
                now = time.perf_counter()
                tokens = batch_size.tokens - first_token
                ending.loss, ending.tokens_per_second = loss, tokens / (now - started)
                show(training.step, loss, ending.tokens_per_second, batch_size.status())
                # Signals and clocks differ between ranks, and a save takes them all.
                signal_number, is_due = ranks.largest(
                    stop.signal_number or 0, int(now - last_saved >= CHECKPOINT_SECONDS)
                )
                if signal_number:
                    is_kept = True
                    break
                if is_kept and is_due:
                    _save_or_warn(saver)
                    last_saved = time.perf_counter()
        if is_kept:
            ending.saved_to = saver.save()
            # A signal during the last save still means "stop", so do not go on to validate.
            ending.stop_signal = ranks.largest(stop.signal_number or 0)[0] or None
    return ending


def _save_or_warn(saver: Saver) -> None:
    # A disk that is full now may not be at the next try, and stopping would lose the steps anyway.
    try:
        saver.save()
    except CommandError as error:
        note(f"warning: {error}; training goes on")


def _require_finite(loss: float, training: Training) -> None:
    if not math.isfinite(loss):
        advice = ", or --dtype bf16" if training.settings.dtype == "fp16" else ""
        if (rest := training.settings.embedding_lr) != training.settings.lr:
            advice = f", or an --embedding-lr below {rest:g}{advice}"
        raise CommandError(
            f"the loss is {loss} at step {training.step}: "
            f"try an --lr below {training.settings.lr:g}{advice}"
        )


def _outcome(training: Training, ending: _Ending) -> Outcome:
    optimizer = training.optimizer
    memory, spread = optimizer.memory_report(), training.layout
    state_bytes, adamw_bytes = max(ranks.gather((memory.state_bytes, memory.adamw_bytes)))
    # The ranks of a stage count the same skips.
    skipped = sum(ranks.gather(optimizer.skipped_updates)[:: spread.size // spread.pp])
    result = {
        **asdict(training.settings),
        **asdict(spread),
        "ranks": spread.size,
        "device": str(training.device),
        "kernels": machine.kernels_name(training.device),
        "steps_done": training.step,
        "interrupted": ending.stop_signal is not None,
        "training_loss": ending.loss,
        "validation_loss": ending.validation_loss,
        "tokens": training.batch_size.tokens,
        "last_batch": training.batch_size.sequences,
        "critical_batch": training.batch_size.critical,
        "tokens_per_second": ending.tokens_per_second,
        "skipped_updates": skipped,
        "parameters": training.parameter_count,
        "state_bytes": state_bytes,
        "adamw_state_bytes": adamw_bytes,
        "peak_bytes": max(ranks.gather(machine.peak_bytes(training.device))),
        "bytes_sent": None if training.radius is None else training.radius.bytes_sent,
        "checkpoint": ending.saved_to and str(ending.saved_to),
        "saved_model": ending.model_folder and str(ending.model_folder),
        "plot": ending.plot,
    }
    if ending.stop_signal is not None:
        return Outcome(result, summary.stopped(result), status=128 + ending.stop_signal)
    return Outcome(result, summary.finished(result))
