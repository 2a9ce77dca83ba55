"""Writes the file that --plot names."""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slimstep.cli.common.errors import CommandError, failing_as, first_line
from slimstep.cli.common.formatting import note

SUFFIXES = (".png", ".svg", ".pdf")
# A file's name is not TeX, whatever the user's matplotlibrc says, and an SVG keeps it as text.
_STYLE: Any = {"text.usetex": False, "svg.fonttype": "none"}


def require_drawable(path: Path) -> None:
    """Finds out now what would otherwise fail after the run."""
    if path.suffix.lower() not in SUFFIXES:
        raise CommandError(f"--plot {path} must end in one of {', '.join(SUFFIXES)}")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise CommandError(
            "--plot needs matplotlib, from slimstep's 'plot' extra: pip install matplotlib"
        ) from None
    with failing_as(f"cannot write --plot {path}", OSError):
        if path.exists():
            path.open("ab").close()
        else:
            # Missing folders are made later, so that a refused run leaves none.
            nearest = next(folder for folder in path.absolute().parents if folder.exists())
            tempfile.TemporaryFile(dir=nearest).close()


def save_or_warn(file: str, make_figure: Callable[[], Any]) -> str | None:
    """Returns `file` if it was written. A command's result is worth more than its picture."""
    import matplotlib

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        try:
            Path(file).parent.mkdir(parents=True, exist_ok=True)
            make_figure().savefig(Path(file), dpi=150)
        except OSError as error:
            note(f"warning: cannot write --plot {file}: {first_line(error)}")
            return None
    return file
