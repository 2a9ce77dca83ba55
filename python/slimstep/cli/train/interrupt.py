"""Holds Ctrl-C, SIGTERM and SIGHUP back until a step has ended, when a run can be saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

# Launchers forward a Ctrl-C that the terminal has already delivered; that is not a second one.
_ECHO_SECONDS = 1.0


@dataclass
class StopRequest:
    signal_number: int | None = None
    received_at: float = 0.0

    def receive(self, number: int, frame: FrameType | None) -> None:
        if self.signal_number is None:
            self.signal_number, self.received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt


@contextlib.contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """Inside the block a signal only leaves a request. A second Ctrl-C stops at once."""
    request = StopRequest()
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            # Under nohup, a closed terminal is no reason to stop.
            hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
            for number in (signal.SIGINT, signal.SIGTERM, *hangup):
                restore.callback(signal.signal, number, signal.signal(number, request.receive))
        yield request
