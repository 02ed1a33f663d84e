"""Keeps the processes of a distributed run in step. With one process, all of this is a no-op.

Every process runs the same program. Only the first, the leader, touches the run folder and the
model cache, and it tells the others what it found. So they need no shared file system, and cannot
disagree about what is done.
"""

import contextlib
import functools
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from gtdp_jax.errors import InputError, RunError

P = ParamSpec("P")
T = TypeVar("T")

_PIECE = 2**24  # Bytes to broadcast at once.
_SECONDS_TO_LEAVE = 30
_LOST = re.compile(r"Connection (closed|reset)|Socket closed|Broken pipe|remote process exited")


class _State:
    joined = False
    alone = False  # The leader is inside `once`.
    preparing = False  # The others' next collective is an `_exchange`.


def join(coordinator: str | None, count: int | None, number: int | None) -> None:
    """Starts JAX's distributed runtime: as given, or with no coordinator, as JAX detects it."""
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Before the backend starts.
    by_hand = {
        "cluster_detection_method": "deactivate",
        # JAX would listen on every interface.
        "coordinator_bind_address": os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator),
    }
    options: dict[str, Any] = by_hand if coordinator else {}
    try:
        jax.distributed.initialize(
            coordinator, count, number, shutdown_timeout_seconds=_SECONDS_TO_LEAVE, **options
        )
    except (ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(
            f"cannot join the other hosts ({cause}). Check --coordinator, --num-processes and "
            "--process-id, which are needed where JAX detects no TPU pod, Slurm or Open MPI."
        ) from error
    _State.joined = _State.preparing = jax.process_count() > 1


def require_joined() -> None:
    """Refuses to run on one host of several that have not joined. It starts JAX's backend.

    The hosts of a TPU pod see each other's devices even without JAX's distributed runtime. Each
    would then act as process 0, and wait for the others for ever at the first checkpoint.
    """
    if jax.process_count() > 1 and not _State.joined:
        raise InputError(
            f"this is one of {jax.process_count()} hosts that share their devices. Add "
            "--distributed on all of them. Run predict, export and perturb on a single machine, "
            "for example with JAX_PLATFORMS=cpu."
        )


def leads() -> bool:
    return not _State.joined or jax.process_index() == 0


def once(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, run by the leader alone. Every host gets its result, or raises its error."""

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if not _State.joined or _State.alone:
            return fn(*args, **kwargs)
        result: Any = None
        if leads():
            _State.alone = True
            try:
                result = fn(*args, **kwargs)
            except Exception as error:
                result = error
            finally:
                _State.alone = False
        return _exchange(result)[0]

    return wrapper


@contextlib.contextmanager
def entered(manager: contextlib.AbstractContextManager[T]) -> Iterator[T]:
    """A context, such as a lock, that the leader alone holds."""
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _State, "alone", False)
        value = once(stack.enter_context)(manager)
        stack.callback(setattr, _State, "alone", True)  # The leader leaves it alone too.
        yield value


def anywhere(*flags: bool) -> list[bool]:
    """For each flag, whether any host has it set."""
    if not _State.joined:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(0).tolist()


def agree(values: Mapping[str, Any], *, last: bool = False) -> None:
    """Stops every host unless all have these values. After the `last`, they begin to compute."""
    if not _State.joined:
        return
    first, *others = _exchange(dict(values))
    _State.preparing = False
    for number, other in enumerate(others, 1):
        for name in {**first, **other}:
            if first.get(name) != other.get(name):
                raise InputError(
                    f"the hosts differ in {name}: {first.get(name)} in process 0, and "
                    f"{other.get(name)} in process {number}. Start each with the same command, "
                    "release and data."
                )
    _State.preparing = not last


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Silences all but the leader, and tells all what one refuses before the work begins."""
    try:
        with contextlib.ExitStack() as stack:
            if not leads():
                nowhere = stack.enter_context(Path(os.devnull).open("w"))
                stack.enter_context(contextlib.redirect_stdout(nowhere))
                stack.enter_context(contextlib.redirect_stderr(nowhere))
            yield
    except Exception as error:
        if (
            _State.joined
            and isinstance(error, jax.errors.JaxRuntimeError | ValueError)
            and _LOST.search(str(error))
        ):
            raise RunError(
                "lost touch with another host. The same command, on all of them, resumes."
            ) from error
        if _State.preparing:
            with contextlib.suppress(Exception):
                _exchange(InputError(f"process {jax.process_index()}: {error}"))
        raise


def _exchange(value: Any) -> list[Any]:
    """Every host's value. If one is an exception, every host raises it."""
    message = b"" if value is None else pickle.dumps(value)
    lengths = multihost_utils.process_allgather(np.array(divmod(len(message), _PIECE)))
    values = []
    for source, (pieces, rest) in enumerate(lengths.tolist()):
        received, own = [], source == jax.process_index()
        for number, size in enumerate([_PIECE] * pieces + [rest] * (rest > 0)):
            piece = message[number * _PIECE : number * _PIECE + size] if own else b""
            room = max(4096, 1 << (size - 1).bit_length())  # Few sizes, so few compilations.
            words = np.frombuffer(piece.ljust(room, b"\0"), np.uint32)
            received.append(multihost_utils.broadcast_one_to_all(words, own).tobytes()[:size])
        values.append(value if own else pickle.loads(b"".join(received)) if received else None)
    for error in values:
        if isinstance(error, Exception):
            _State.preparing = False
            raise error
    return values
