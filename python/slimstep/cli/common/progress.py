"""Training's progress on stderr: a bar in a terminal, and a line now and then in a log."""

import contextlib
from collections.abc import Callable, Iterator

from slimstep.cli.common.formatting import note

_LOG_LINES = 10


@contextlib.contextmanager
def training_progress(
    done: int, steps: int, unit: str = "tokens"
) -> Iterator[Callable[[int, float, float, str], None]]:
    """Yields a function to call with the steps done, the loss, the units a second and a remark."""
    from rich import progress
    from rich.console import Console

    # While the bar is up, all of stderr passes through this console, file names included.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=4,
    )
    task = bar.add_task("", total=steps, completed=done)

    def show(step: int, loss: float, rate: float, remark: str) -> None:
        status = f"loss {loss:.3f}  {rate:,.0f} {unit}/s  {remark}".rstrip()
        if console.is_interactive:
            bar.update(task, completed=step, description=status)
        elif step == steps or step % max(1, steps // _LOG_LINES) == 0:
            note(f"step {step}/{steps}  {status}")

    with bar if console.is_interactive else contextlib.nullcontext():
        yield show
