"""Whether this process can serve as a keeper, which forks the script's remainder."""

import contextlib
import ctypes
import gc
import io
import os
import sys
import threading
import warnings

import jax

from perturbax.errors import InputError

_FIX = "Call `px.initialize(restarts=...)`"
_FLUSH_SECONDS = 5.0


def check_can_fork() -> None:
    """Raise an `InputError` if a forked child could not work, and warn if it may not."""
    if sys.platform != "linux":
        raise InputError("Restarts in place need Linux. Leave `restarts` out.")
    if threading.current_thread() is not threading.main_thread():
        raise InputError(f"Only the main thread can restart in place. {_FIX} there.")
    if jax.distributed.is_initialized():
        raise InputError(
            f"This process has already joined its job, and a forked child cannot. {_FIX} in place "
            "of `jax.distributed.initialize()` or of an earlier `px.initialize()`."
        )
    if _has_back_end():
        raise InputError(
            f"JAX's back end has already started, and would not work in a forked child. {_FIX} "
            "before anything that makes a JAX array or asks for devices, such as `jnp.zeros`, "
            "`jax.random.key` or `jax.devices()`, in this script and the modules that it imports."
        )
    if _has_started_cuda():
        raise InputError(
            "A library has already started CUDA, as TensorFlow does when it looks for GPUs, so a "
            f"forked child would fall back to the CPU. {_FIX} before importing or using it."
        )
    if not _survives_fork():
        raise InputError(
            "A library that has already started, such as TensorStore after `px.load` or a read by "
            f"Orbax, aborts in a forked child. {_FIX} before reading any checkpoint."
        )
    if others := [x.name for x in threading.enumerate() if x is not threading.current_thread()]:
        warnings.warn(
            f"These threads will not run in the forked child: {', '.join(others)}. {_FIX} before "
            "starting loggers, data loaders and pools, or whatever waits for them will hang.",
            stacklevel=3,
        )


def flush_files() -> None:
    """Write out what every open file has buffered, unless that blocks."""

    def flush() -> None:
        for each in gc.get_objects():
            if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
                with contextlib.suppress(OSError, ValueError):
                    each.flush()

    thread = threading.Thread(target=flush, name="perturbax-flush", daemon=True)
    thread.start()
    thread.join(_FLUSH_SECONDS)


def fork() -> int:
    """`os.fork`, without writing buffered output twice."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    with warnings.catch_warnings():  # Python counts the idle threads that importing NumPy starts.
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        return os.fork()


def _has_back_end() -> bool:
    """JAX has no public way to ask, but it checks this before it refuses a job of no processes."""
    try:
        jax.distributed.initialize("127.0.0.1:1", 0, 0, cluster_detection_method="deactivate")
    except ValueError:
        return False
    except RuntimeError:
        return True
    raise AssertionError("JAX accepted a job of no processes.")


def _has_started_cuda() -> bool:
    """The driver counts its devices only once it has been started, and asking does not start it."""
    if jax.config.jax_platforms == "cpu":  # type: ignore
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _survives_fork() -> bool:
    if not (pid := fork()):
        os._exit(0)
    return os.waitpid(pid, 0)[1] == 0
