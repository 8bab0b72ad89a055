"""Supervising one worker process: its pipes, its time and memory limits, and its termination."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import psutil

from opcheck import cgroups, journal
from opcheck.findings import Finding
from opcheck.workers import descendants
from opcheck.workers.compile_cache import prepare_cache_directory
from opcheck.workers.gpus import VISIBLE_DEVICES_VARIABLE
from opcheck.workers.messages import Job
from opcheck.workers.postmortem import Termination, describe_termination
from opcheck.workers.server import serve_requests
from opcheck.workers.startup import (
    get_fork_server_variables,
    get_inherited_variables,
    override_interpreter_environment,
    start_fork_server,
)

_POLL_SECONDS = 0.05  # The interval at which the limits are checked.
_STACK_DUMP_SECONDS = 0.2  # The time that faulthandler gets to print the stacks.
_JOIN_SECONDS = 1  # A process that is blocked in a driver may never exit.
_CHECKING_TIMEOUT_SECONDS = 900  # For opcheck's own work between two calls of the user's code.
_MAX_OUTPUT_BYTES = 2**15  # Enough for a stack dump and the lines before it.
_PIPE_BUFFER_BYTES = 2**16  # The capacity of a pipe on Linux.
_MIN_DEFAULT_MEMORY_BYTES = 2**30  # Without --memory, a smaller worker is never stopped.


class WorkerTerminatedError(Exception):
    """The process crashed, or was killed for exceeding a limit."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


class WorkerProcess:
    """A process that runs `serve_requests` for `job`, with `variables` added to its environment.

    With `gpu_id`, it sees only that GPU.
    """

    def __init__(self, job: Job, variables: dict[str, str], gpu_id: str | None = None) -> None:
        start_fork_server()
        # The fork server has already imported JAX, so it is too late there to set JAX's variables.
        can_fork = variables.items() <= get_fork_server_variables().items()
        context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        journal_buffer = context.RawArray("B", journal.BUFFER_BYTES)
        self._journal = journal.Journal(journal_buffer)
        self._journal.begin_stage("checking")
        self._memory_limit_gb = job.settings.memory
        self._output = bytearray()

        self._connection, child_connection = context.Pipe()
        self._output_reader, output_writer = context.Pipe(duplex=False)
        watchdog_reader, self._watchdog_writer = context.Pipe(duplex=False)
        child_ends = child_connection, output_writer, watchdog_reader
        cache_directory = prepare_cache_directory() if job.settings.cache else None
        environment = get_inherited_variables() | variables | ({VISIBLE_DEVICES_VARIABLE: gpu_id} if gpu_id else {})
        self._marker = descendants.create_marker()
        arguments = job, environment, cache_directory, journal_buffer, self._marker, *child_ends
        self._process = context.Process(target=serve_requests, args=arguments)  # type: ignore[attr-defined]
        with override_interpreter_environment():
            self._process.start()
        for child_end in child_ends:
            child_end.close()

    def send_request(self, op_name: str, explore_share: float) -> None:
        self._output.clear()
        with suppress(OSError):  # If the process has exited, `receive_reply` reports it.
            self._connection.send((op_name, explore_share))

    def receive_reply(self, timeout: float) -> Any:
        """Wait for the reply, or raise `WorkerTerminatedError`. `timeout` applies to each stage in the journal."""
        while True:
            ready = wait([self._connection, self._output_reader, self._process.sentinel], _POLL_SECONDS)
            self._read_output(0)
            if self._connection in ready:
                with suppress(EOFError, OSError):
                    return self._connection.recv()
            if self._connection in ready or self._process.sentinel in ready:
                self._process.join(_JOIN_SECONDS)
                raise self._terminate_process(Termination(exit_code=self._process.exitcode))
            if termination := self._find_exceeded_limit(timeout):
                raise self._terminate_process(termination)

    def measure_memory(self) -> int:
        """Return the resident set size in bytes, or 0 if the process has exited."""
        with suppress(psutil.Error):
            return int(psutil.Process(self._process.pid).memory_info().rss)
        return 0

    def kill(self) -> None:
        """Kill the process and its descendants. Safe to call from any thread."""
        with suppress(psutil.Error):
            # Some descendants may have left the process group.
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        descendants.kill_marked_processes(self._marker)

    def close(self) -> None:
        if self._connection.closed:
            return
        self.kill()
        self._process.join(_JOIN_SECONDS)
        for pipe_end in (self._connection, self._output_reader, self._watchdog_writer):
            pipe_end.close()

    def _read_output(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._output_reader.poll(max(deadline - time.monotonic(), 0)):
            data = os.read(self._output_reader.fileno(), _PIPE_BUFFER_BYTES)
            self._output = (self._output + data)[-_MAX_OUTPUT_BYTES:]
            if not data or time.monotonic() > deadline:
                return

    def _find_exceeded_limit(self, timeout: float) -> Termination | None:
        entry = self._journal.read_header()
        if entry.stage == "checking":
            timeout = max(timeout, _CHECKING_TIMEOUT_SECONDS)
        if entry.stage != "idle" and entry.elapsed_seconds > timeout:
            return Termination(timeout=timeout)
        memory_bytes = self.measure_memory()
        if _is_over_memory_limit(memory_bytes, self._memory_limit_gb):
            return Termination(memory_bytes=memory_bytes)
        return None

    def _terminate_process(self, termination: Termination) -> WorkerTerminatedError:
        if termination.exit_code is None:
            with suppress(OSError):
                os.kill(self._process.pid, signal.SIGUSR1)  # Makes faulthandler print the stacks.
        self._read_output(_STACK_DUMP_SECONDS)
        self.close()
        output = self._output.decode(errors="replace")
        return WorkerTerminatedError(describe_termination(termination, self._journal.read_entry(), output))


def _is_over_memory_limit(used_bytes: int, limit_gb: float | None) -> bool:
    if limit_gb:
        return used_bytes > limit_gb * 1e9
    if used_bytes <= _MIN_DEFAULT_MEMORY_BYTES:
        return False
    memory = psutil.virtual_memory()
    total_bytes, available_bytes = cgroups.limit_memory(memory.total, memory.available)
    # Several workers can exhaust the machine together. Stop a large one before the kernel kills an arbitrary process.
    is_nearly_exhausted = available_bytes < total_bytes / 20
    limit_bytes = total_bytes / 8 if is_nearly_exhausted else total_bytes / 2
    return used_bytes > limit_bytes
