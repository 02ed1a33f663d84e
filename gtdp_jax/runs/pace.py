"""When a loop saves: every so often, and on SIGTERM, after which it stops."""

import signal
import threading
import time
from typing import Any, Self

from gtdp_jax import hosts
from gtdp_jax.errors import Terminated


class Pace:
    """Holds SIGTERM back while entered. At other times all work is saved, and the signal kills."""

    def __init__(self, seconds_between: float):
        self._seconds_between = seconds_between
        self._saved_at = time.monotonic()
        self._heard = self._stopping = False
        self._before: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = signal.signal(signal.SIGTERM, self._hear)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if self._before is not None:
            signal.signal(signal.SIGTERM, self._before)
        if kind is None and hosts.anywhere(self._heard)[0]:
            raise Terminated

    def due(self) -> bool:
        """The same on every host, whichever of them got the signal."""
        late = time.monotonic() - self._saved_at >= self._seconds_between
        late, self._stopping = hosts.anywhere(late, self._heard)
        return late or self._stopping

    def saved(self) -> None:
        if self._stopping:
            raise Terminated
        self._saved_at = time.monotonic()

    def _hear(self, *_: object) -> None:
        self._heard = True
