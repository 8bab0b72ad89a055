"""Starting the interpreters that workers run in, whatever the user's environment and working directory hold."""

import functools
import multiprocessing.util
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing import forkserver

PRELOADED_MODULES = ["opcheck.workers.preload"]

# A socket path has at most 103 characters on macOS and 107 on Linux, of which multiprocessing takes 32. Its own
# fallback to /tmp assumes 28, and so misses four lengths.
_MAX_TEMPORARY_DIRECTORY_LENGTH = 103 - 32
_environment_lock = threading.Lock()


def start_fork_server() -> None:
    """Start the server that imports JAX once, and from which workers are forked. It never initializes a backend."""
    with override_interpreter_environment():
        get_fork_server_variables()
        _create_socket_directory()
        forkserver.set_forkserver_preload(PRELOADED_MODULES)
        forkserver.ensure_running()


@functools.cache
def get_fork_server_variables() -> dict[str, str]:
    """Return the environment at the first call, which is when the fork server starts."""
    return dict(os.environ)


@contextmanager
def override_interpreter_environment() -> Iterator[None]:
    """Set the environment for the interpreters that multiprocessing starts in this block."""
    overrides = {
        # They start with -c, which would let a signal.py in the working directory shadow the standard library.
        "PYTHONSAFEPATH": "1",
        # JAX and Hypothesis rely on the side effects of their imports. Explicit `lazy import` still works.
        "PYTHON_LAZY_IMPORTS": None,
    }
    with _environment_lock:
        original_values = {name: os.environ.get(name) for name in overrides}
        update_environment(overrides)
        try:
            yield
        finally:
            update_environment(original_values)


def get_inherited_variables() -> dict[str, str | None]:
    """Return the values that a worker must restore, so that the user's scripts can still import their siblings."""
    with _environment_lock:
        return {"PYTHONSAFEPATH": os.environ.get("PYTHONSAFEPATH")}


def update_environment(variables: Mapping[str, str | None]) -> None:
    """Set each variable, or unset it if its value is None."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _create_socket_directory() -> None:
    """multiprocessing creates one directory for its sockets, and reuses it in this process and in the workers."""
    user_directory = tempfile.gettempdir()
    if len(os.fsencode(user_directory)) > _MAX_TEMPORARY_DIRECTORY_LENGTH:
        tempfile.tempdir = "/tmp"
    try:
        multiprocessing.util.get_temp_dir()
    finally:
        tempfile.tempdir = user_directory
