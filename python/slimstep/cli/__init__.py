"""The `slimstep` command.

Each subcommand has a folder, whose `main` module has `add_arguments(parser)` and
`run(args) -> Outcome`. Only the chosen one is imported, and it imports optional packages only when
it runs, so that `--help` needs nothing but torch.
"""

import argparse
import contextlib
import importlib
import io
import json
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from slimstep.cli.common import launch
from slimstep.cli.common.command import Outcome
from slimstep.cli.common.errors import CommandError, first_line
from slimstep.cli.common.formatting import Expendable, note
from slimstep.cli.common.machine import is_out_of_memory

_COMMANDS = {
    "train": "Train a LLaMA on a text file, or fine-tune a transformers model.",
    "plan": "Predict the memory that training a model takes, on one device or on a cluster.",
    "bench": "Time an optimizer step and measure its memory, "
    "beside torch's optimizers and installed peers.",
    "check": "Describe this installation, "
    "and run each kernel against the reference on each device.",
    "temporal": "Train a temporal graph network to predict the next links in a file of events.",
    "stand-in": "Run a program with slimstep in the place of galore_torch and apollo_torch.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse would bury the cause under the whole usage text.
        launch.report_failure(f"{self.prog}: {message}")
        self.exit(2)


def _build_parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = _Parser(prog="slimstep", description="Memory-efficient optimizers for PyTorch.")
    subparsers = parser.add_subparsers(dest="command", title="commands")
    for name, purpose in _COMMANDS.items():
        # An abbreviation that works today would break when a flag is added.
        subparser = subparsers.add_parser(
            name, help=purpose, description=purpose, allow_abbrev=False
        )
        if name == chosen:
            _module_of(name).add_arguments(subparser)
        subparser.add_argument(
            "--json", action="store_true", help="print the result as one JSON object"
        )
    return parser


def _module_of(command: str) -> ModuleType:
    return importlib.import_module(f"slimstep.cli.{command.replace('-', '_')}.main")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = _build_parser(next((it for it in arguments if it in _COMMANDS), None))
    args = parser.parse_args(arguments, argparse.Namespace(arguments=arguments))
    place = launch.current()
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    # Only rank 0 shows its progress.
    progress = Expendable(io.StringIO() if place.rank else sys.stderr)
    try:
        # Whatever another library prints must not end up inside the result.
        with contextlib.redirect_stderr(progress), contextlib.redirect_stdout(progress):
            outcome: Outcome = _module_of(args.command).run(args)
    except CommandError as error:
        launch.report_failure(f"slimstep {args.command}: {error}")
        return 1
    except KeyboardInterrupt:
        if place.rank == 0:
            note(f"slimstep {args.command}: interrupted")
        return 128 + signal.SIGINT
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        note(launch.on_this_rank(f"slimstep {args.command}: out of memory: {first_line(error)}"))
        return 1
    if place.rank == 0:
        print(json.dumps(outcome.result, allow_nan=False) if args.json else outcome.summary)
    # Any other status than 0 would have torchrun end rank 0 before it has printed.
    return 0 if place.local_rank else outcome.status
