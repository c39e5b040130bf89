"""Ctrl-C and SIGTERM."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stopping_gracefully(stop: Callable[[], None]) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM calls `stop`. A second ends the process, which is as safe as a crash."""

    def handle(number: int, _: object) -> None:
        for caught in previous:
            signal.signal(caught, signal.SIG_DFL)
        os.write(2, b"\nStopping once what is in flight is recorded. Again to quit at once.\n")
        stop()

    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def cancel_on_signal() -> Iterator[threading.Event]:
    """The `cancel` for a call of the API."""
    cancel = threading.Event()
    with stopping_gracefully(cancel.set):
        yield cancel
