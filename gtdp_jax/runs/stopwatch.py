"""Wall-clock seconds by phase, with JAX's tracing and XLA's compilation counted apart."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax

_EVENTS = {
    "/jax/core/compile/jaxpr_trace_duration": "tracing",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "tracing",
    "/jax/core/compile/backend_compile_duration": "compilation",  # Or loading from its cache.
}


class Stopwatch:
    """Each second goes to the innermost phase open at the time. Enter it to hear JAX's events."""

    def __init__(self, earlier: Mapping[str, float]):
        self._seconds = defaultdict(float, {"tracing": 0.0, "compilation": 0.0, **earlier})
        self._open: list[str] = []
        self._since = time.time()
        self._events: list[tuple[float, float]] = []

    def __enter__(self) -> Self:
        jax.monitoring.register_event_time_span_listener(self._hear)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._hear)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._charge()
        self._open.append(name)
        try:
            yield
        finally:
            self._charge()
            self._open.pop()

    def seconds(self) -> dict[str, float]:
        self._charge()
        return {name: round(value, 3) for name, value in self._seconds.items()}

    def _charge(self) -> None:
        now = time.time()
        self._seconds[self._current()] += now - self._since
        self._since = now

    def _current(self) -> str:
        return self._open[-1] if self._open else "other"

    def _hear(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event not in _EVENTS:
            return
        own = end_time - start_time
        while self._events and self._events[-1][0] >= start_time:  # Nested ones were heard first.
            own -= self._events.pop()[1]
        self._events.append((start_time, end_time - start_time))
        self._seconds[_EVENTS[event]] += own
        self._seconds[self._current()] -= own
