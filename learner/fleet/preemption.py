"""Handles the signals that come before a preemption or a shutdown."""

import os
import signal
import threading
import time
from collections.abc import Sequence
from types import FrameType

from skerry.common.errors import EXIT_RETRYABLE

FLUSH_SECONDS = 20.0
"""Clouds give 30 s or more, and torchrun kills its workers 30 s after it passes a signal on."""

_EXIT_SECONDS = 2.0


class PreemptionSignal:
    """Catches the signals that nobody else handles, until it is closed."""

    def __init__(self, signals: Sequence[signal.Signals]) -> None:
        self.deadline: float | None = None
        # A step or a collective may outlast the notice, and cannot be interrupted.
        self._backstop = threading.Timer(FLUSH_SECONDS + _EXIT_SECONDS, os._exit, [EXIT_RETRYABLE])
        self._backstop.daemon = True
        is_main = threading.current_thread() is threading.main_thread()
        defaults = (signal.SIG_DFL, signal.default_int_handler)
        self._previous = {
            number: signal.signal(number, self._receive)
            for number in signals
            if is_main and signal.getsignal(number) in defaults
        }

    def _receive(self, _number: int, _frame: FrameType | None) -> None:
        if self.deadline is None:
            self.deadline = time.monotonic() + FLUSH_SECONDS
            self._backstop.start()

    def close(self) -> None:
        self._backstop.cancel()
        while self._previous:
            signal.signal(*self._previous.popitem())
