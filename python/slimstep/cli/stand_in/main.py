"""The command `slimstep stand-in`."""

import argparse
import os
from pathlib import Path
from typing import NoReturn

from slimstep.cli.common.errors import CommandError, failing_as

# Modules and metadata under the published packages' names. Nothing else has them on its path.
PACKAGES = Path(__file__).with_name("packages")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="PROGRAM ...",
        help="a command line, such as: llamafactory-cli train config.yaml",
    )


def run(args: argparse.Namespace) -> NoReturn:
    if not args.program:
        raise CommandError("give a program to run, as in: slimstep stand-in python train.py")
    # Through the environment, so that it reaches the processes that the program starts.
    path = os.pathsep.join(filter(None, [str(PACKAGES), os.environ.get("PYTHONPATH")]))
    with failing_as(f"cannot run {args.program[0]}", OSError):
        os.execvpe(args.program[0], args.program, os.environ | {"PYTHONPATH": path})
