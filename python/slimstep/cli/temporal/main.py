"""The command `slimstep temporal`."""

import argparse
import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from slimstep.cli.common import files, launch, machine, ranks
from slimstep.cli.common.command import Outcome
from slimstep.cli.common.errors import CommandError, failing_as, first_line, is_installed
from slimstep.cli.common.formatting import format_table, note
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.common.progress import training_progress
from slimstep.cli.common.rescue import Saver
from slimstep.cli.temporal import flags
from slimstep.temporal import Events, Model, Trainer, read_events
from slimstep.temporal._trainer import Progress, usual_lr

FORMAT_VERSION = 1
_FILE_NAME = "temporal.pt"

add_arguments = flags.add_arguments


def run(args: argparse.Namespace) -> Outcome:
    place = launch.current()
    device = machine.own_device(args.device, place)
    if args.threads:
        torch.set_num_threads(args.threads)
    with ranks.joined(place, device) if place.by_torchrun else contextlib.nullcontext():
        try:
            return _run(args, device)
        except ValueError as error:
            raise CommandError(first_line(error)) from None


def _run(args: argparse.Namespace, device: torch.device) -> Outcome:
    resumed = Path(args.resume) if args.resume else None
    if resumed and resumed.is_dir():
        resumed /= _FILE_NAME
    if args.next is not None and not resumed:
        raise CommandError("--next needs a saved model: give its folder with --resume")
    with ranks.failing_together():
        saved = _load(resumed) if resumed else None
        settings = flags.settings(args, saved["settings"] if saved else None)
        events = _read(args.events, settings)
    days = (events.times[-1] - events.times[0]).item() / 86_400
    note(f"{args.events}: {events}, over {days:,.4g} days\nread {events._read_as}")
    trainer = _trainer(events, settings, args.parallelism, device)
    if saved:
        if args.next is None and saved["trainer"]["events_digest"] != events._digest:
            raise CommandError(f"{resumed} was trained on other events, and serves only --next")
        trainer.load_state_dict(saved["trainer"])
    if args.next is not None:
        return _likeliest(trainer, args.next, args.count)

    out = Path(args.out) / _FILE_NAME if args.out else resumed
    with files.claim(out, resumed) if out else contextlib.nullcontext():
        saver = Saver(partial(_save, trainer, settings), out, _FILE_NAME)
        rate = _fit(trainer, settings, saver.save if out else lambda: None)
        if out and out != resumed and rate is None:
            saver.save()
    return _outcome(trainer, rate, saver.spare or out)


def _load(path: Path) -> dict[str, Any]:
    saved = files.read_file(path)
    if not isinstance(saved, dict) or not {"format_version", "settings", "trainer"} <= saved.keys():
        raise CommandError(f"{path} was not saved by slimstep temporal")
    if saved["format_version"] > FORMAT_VERSION:
        raise CommandError(f"{path} has format {saved['format_version']}: upgrade slimstep")
    return saved


def _read(path: str, settings: dict[str, Any]) -> Events:
    try:
        with failing_as(f"cannot read {path}", OSError):
            return read_events(path, **{name: settings[name] for name in flags.OF_THE_FILE})
    except (ValueError, ImportError) as error:
        raise CommandError(str(error)) from None


def _trainer(
    events: Events,
    settings: dict[str, Any],
    parallelism: tuple[int, int, int] | None,
    device: torch.device,
) -> Trainer:
    torch.manual_seed(settings["seed"])
    model = Model(events, **{name: settings[name] for name in flags.OF_THE_MODEL})
    recipe = OPTIMIZERS[settings["optimizer"]]
    lr = settings["lr"] or usual_lr(launch.current().size)
    optimizer = recipe.build(model.to(device), lr, recipe.default_rank(model.width))
    options = {"batch_size": settings["batch"]} | {
        it: settings[it] for it in ("negatives", "eval_negatives", "seed")
    }
    return Trainer(model, events, optimizer, parallelism=parallelism, **options)


def _fit(trainer: Trainer, settings: dict[str, Any], save: Callable[[], object]) -> float | None:
    """Returns the events a second, unless there was nothing left to train."""
    if not is_installed("rich"):
        raise CommandError(
            "training needs rich, from slimstep's 'temporal' extra: pip install rich"
        )
    epochs, rate, loss = settings["epochs"], None, 0.0
    done, steps = (trainer._training.steps_by(it) for it in (len(trainer.validation_mrr), epochs))
    if settings["static_memory"] and not trainer.validation_mrr:
        note("pre-training the static memory")
    with training_progress(done, max(done, steps), unit="events") as show:

        def follow(progress: Progress) -> None:
            nonlocal rate, loss
            rate, loss = progress.events_per_second, progress.loss or loss
            remark = f"best validation MRR {_best_mrr(trainer):.3f}" if trainer.best_epoch else ""
            show(progress.step, loss, rate, remark)
            if progress.validation_mrr is not None:
                save()

        trainer.fit(epochs, follow)
    return rate


def _best_mrr(trainer: Trainer) -> float:
    return trainer.validation_mrr[trainer.best_epoch - 1]


def _save(trainer: Trainer, settings: dict[str, Any], path: Path) -> None:
    state = {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "trainer": trainer.state_dict(),
    }
    ranks.by_first(lambda: files.replace_file(state, path))


def _outcome(trainer: Trainer, rate: float | None, out: Path | None) -> Outcome:
    scores, by_epoch, best_epoch = trainer.test(), trainer.validation_mrr, trainer.best_epoch
    result = {
        "events": len(trainer.events),
        "nodes": trainer.events.nodes,
        "features": trainer.events.features.shape[1],
        "parallelism": trainer.parallelism,
        "epochs": len(by_epoch),
        "best_epoch": best_epoch,
        "validation_mrr": by_epoch,
        "test_mrr": scores["mrr"],
        "test_average_precision": scores["average_precision"],
        "baseline_mrr": scores["baseline_mrr"],
        "events_per_second": rate,
        "saved": out and str(out),
    }
    rows = [
        ["test MRR", f"{scores['mrr']:.3f}"],
        ["  of ranking by when the pair last met", f"{scores['baseline_mrr']:.3f}"],
        ["test average precision", f"{scores['average_precision']:.3f}"],
        [f"validation MRR, at epoch {best_epoch} of {len(by_epoch)}", f"{_best_mrr(trainer):.3f}"],
    ]
    if rate:
        rows.append(["events a second in training", f"{rate:,.0f}"])
    ending = f"Saved in {out}." if out else "Nothing was saved: --out keeps the model."
    return Outcome(result, f"{format_table(rows)}\n{ending}")


def _likeliest(trainer: Trainer, source: str, count: int) -> Outcome:
    ranked = trainer.likeliest(source, count)
    listed = [{"destination": name, "probability": chance} for name, chance in ranked]
    # A name from a file must not reach the terminal as a control sequence.
    rows = [[name if name.isprintable() else repr(name), f"{p:.3f}"] for name, p in ranked]
    table = format_table([["destination", "probability"], *rows])
    return Outcome({"source": source, "next": listed}, table)
