"""What to ask of XLA on the device at hand. Nothing here runs on import."""

import contextlib
import ctypes
import functools
import platform
from collections.abc import Callable
from typing import Any

import jax

from gtdp_jax.models import device

_OPTIONS: dict[str, dict[str, Any]] = {
    # By default XLA hands whole convolutions to YNNPACK, whose weight gradients run at a third of
    # the speed on wide images. It is good at the rest.
    "cpu": {
        "xla_cpu_experimental_ynn_fusion_type": ",".join(
            f"LIBRARY_FUSION_TYPE_{kind}" for kind in ("INDIVIDUAL_DOT", "REDUCE", "ELTWISE")
        ),
    },
    # A training step is 400 kernels of a few microseconds each. As one CUDA graph, convolutions
    # and loops included, they need no launches, and independent ones overlap.
    "gpu": {
        "xla_gpu_enable_command_buffer": (
            "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION,WHILE,CONDITIONAL,"
            "DYNAMIC_SLICE_FUSION"
        ),
        "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
        "xla_gpu_graph_min_graph_size": 1,
        # Trying Triton's kernels for each shape of matrix product takes minutes on a transformer.
        "xla_gpu_enable_triton_gemm": False,
    },
}


def compiler_options() -> dict[str, Any]:
    """The XLA options that the command line compiles with, for your own outermost `jax.jit`.

    Options that the installed XLA does not know are left out. Calling this starts JAX's backend.

    >>> double = jax.jit(lambda x: 2 * x, compiler_options=compiler_options())
    """
    options = _OPTIONS.get(jax.default_backend(), {})
    return {name: value for name, value in options.items() if _accepted(name, value)}


def jit(fn: Callable[..., Any], **kwargs: Any) -> Any:
    """`jax.jit` with `compiler_options`. JAX refuses to nest the result in another `jit`."""
    return jax.jit(fn, compiler_options=compiler_options(), **kwargs)


def jit_once(fn: Callable[..., Any]) -> Any:
    """`jax.jit` for what hardly runs, such as drawing new weights: a third of the compilation."""
    unoptimised = {"xla_backend_optimization_level": 0}
    return jax.jit(fn, compiler_options=unoptimised if on_cpu() else None)


def on_cpu() -> bool:
    return device.platform() == "cpu"


def true_float32() -> contextlib.AbstractContextManager[Any]:
    """A block in which a TPU multiplies float32 values in float32.

    By default it rounds them to bfloat16 first. Products of bfloat16 values stay as fast as they
    were, and other devices are left as they are.
    """
    on_tpu = jax.default_backend() == "tpu"
    return jax.default_matmul_precision("highest") if on_tpu else contextlib.nullcontext()


def start_cudnn() -> None:
    """A CUDA graph loaded from the compilation cache fails if it is the first to use cuDNN."""
    if jax.default_backend() == "gpu":

        def both(x: jax.Array) -> tuple[jax.Array, ...]:
            square = x.reshape(32, 32)
            return jax.lax.conv(x, x[:, :, :3, :3], (1, 1), "SAME"), square @ square

        for gpu in jax.local_devices():
            jax.block_until_ready(jax.jit(both)(jax.numpy.ones((2, 8, 8, 8), device=gpu)))


@functools.cache
def _accepted(name: str, value: Any) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def reuse_cpu_memory() -> None:
    """Stops each CPU step from asking the system for its working memory anew. Affects the process.

    XLA allocates one large block per call, which glibc would unmap on return; faulting it in again
    takes 40% of a ResNet-18 step. Only the main thread's heap can keep such a block, so this also
    makes JAX run programs on the calling thread. Call it before any other use of JAX.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if on_cpu() and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # From malloc.h.
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)
