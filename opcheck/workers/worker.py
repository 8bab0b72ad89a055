"""Checking the ops of one spec in a process that is replaced when it crashes or grows."""

import time
from dataclasses import replace
from typing import Any

from opcheck.findings import LoadError, Result
from opcheck.reporting.text import format_result
from opcheck.settings import DEFAULT_TIMEOUT, SpecError
from opcheck.workers import gpus
from opcheck.workers.messages import Job, OpInfo, PreliminaryResult, RestartRequest, SpecInfo
from opcheck.workers.process import WorkerProcess, WorkerTerminatedError
from opcheck.workers.replay import format_replay_command

_MIN_IMPORT_TIMEOUT_SECONDS = 10  # A short --timeout is meant for the op, not for importing its libraries.
# XLA does not return the memory of compiled programs, so a process is replaced at either of these limits.
_MAX_OPS_PER_PROCESS = 50
_MAX_MEMORY_GROWTH_BYTES = 2**29


class Worker:
    """The parent's handle on a job. It starts a process whenever it needs one."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.preliminary_result: Result | None = None  # Of the op that is being checked, if it has failed.
        self._process: WorkerProcess | None = None
        self._variables: dict[str, str] = {}  # Set by the spec, and needed before JAX is imported.
        self._op_names: list[str] = []
        self._has_accelerator = False
        self._needs_all_gpus = False
        self._inherited_jax_config: dict[str, Any] = {}
        self._is_cancelled = False
        self._checked_op_count = 0  # In the current process.
        self._baseline_memory_bytes = 0  # Of the current process, after its first op.

    def load_spec(self) -> SpecInfo | LoadError:
        """Import the spec in a new process. Raise `SpecError` if the requested device is not available."""
        self.close()
        variables = self.job.config.environment.variables | self._variables
        uses_one_gpu = self.job.settings.device != "cpu" and not self._needs_all_gpus
        gpu_id = gpus.select_gpu(self.job.slot, variables) if uses_one_gpu else None
        self._process = WorkerProcess(self.job, variables, gpu_id)
        self._checked_op_count = 0
        self._baseline_memory_bytes = 0
        try:
            reply = self._receive_reply(max(self.job.settings.timeout or DEFAULT_TIMEOUT, _MIN_IMPORT_TIMEOUT_SECONDS))
        except WorkerTerminatedError as error:
            message = error.finding.message.replace("The op", "The spec")
            return LoadError(self.job.file, "\n".join([message, *error.finding.evidence]))

        if isinstance(reply, RestartRequest):
            return self._restart_process(reply.variables)
        # The spec may have failed to load because it expects several devices.
        if gpu_id and (not isinstance(reply, SpecInfo) or reply.uses_mesh):
            self._needs_all_gpus = True
            return self.load_spec()
        self._op_names = [op.name for op in reply.ops] if isinstance(reply, SpecInfo) else []
        if isinstance(reply, SpecInfo):
            self._has_accelerator = reply.accelerator_count > 0
            self._inherited_jax_config = reply.inherited_jax_config
        if not self._op_names:
            self.close()
        if isinstance(reply, SpecError):
            raise reply
        return reply

    def check_op(self, op: OpInfo) -> Result | LoadError:
        if self._process is None:
            reply = self.load_spec()
            if isinstance(reply, LoadError):
                return reply
        if self._process is None or op.name not in self._op_names:
            message = f"{op.name} is missing when the spec is imported again. Give it a fixed name."
            return LoadError(self.job.file, message)

        start_time = time.monotonic()
        self._process.send_request(op.name, op.explore_share)
        try:
            result = self._receive_result(op)
            self._recycle_process(self._process.measure_memory())
        except WorkerTerminatedError as error:
            elapsed_seconds = round(time.monotonic() - start_time, 3)
            result = Result(op.name, seconds=elapsed_seconds)
            earlier_findings = self.preliminary_result.findings if self.preliminary_result else []
            result = result.apply_findings([error.finding, *earlier_findings], xfail=op.xfail, raises=op.raises)
        except KeyboardInterrupt as interrupt:
            if self.preliminary_result:
                interrupt.add_note(format_result(self.preliminary_result))
            raise
        self.preliminary_result = None
        # After an error such as CUDA_ERROR_ILLEGAL_ADDRESS, all later work on the device fails in that process. The
        # finding need not be an OpError, since the error may have occurred during shrinking.
        if self._has_accelerator and (isinstance(result, LoadError) or result.findings):
            self.close()
        if isinstance(result, LoadError):
            return result
        return self._locate_result(result, op)

    def _receive_result(self, op: OpInfo) -> Result | LoadError:
        timeout = op.timeout or self.job.settings.timeout or DEFAULT_TIMEOUT
        while isinstance(reply := self._receive_reply(timeout), PreliminaryResult):
            self.preliminary_result = self._locate_result(reply.result, op)
        return reply

    def _locate_result(self, result: Result, op: OpInfo) -> Result:
        replay_command = format_replay_command(self.job, op.name, self._inherited_jax_config)
        findings = [replace(finding, replay=replay_command) for finding in result.findings]
        return replace(result, file=self.job.file, line=op.line, findings=findings)

    def cancel(self) -> None:
        """Stop permanently. Safe to call from any thread: the thread that is waiting gets `KeyboardInterrupt`."""
        self._is_cancelled = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None

    def _receive_reply(self, timeout: float) -> Any:
        if self._process is None or self._is_cancelled:
            self.close()
            raise KeyboardInterrupt
        try:
            return self._process.receive_reply(timeout)
        except WorkerTerminatedError:
            self.close()
            if self._is_cancelled:
                raise KeyboardInterrupt from None
            raise

    def _restart_process(self, variables: dict[str, str]) -> SpecInfo | LoadError:
        if variables.keys() - self._variables.keys():
            self._variables |= variables
            return self.load_spec()
        self.close()
        message = f"Each import of the spec changes {', '.join(variables)} again. Use jax.config.update."
        return LoadError(self.job.file, message)

    def _recycle_process(self, memory_bytes: int) -> None:
        """Count a finished op, and close the process if it has reached a limit."""
        self._checked_op_count += 1
        self._baseline_memory_bytes = self._baseline_memory_bytes or memory_bytes
        growth_bytes = memory_bytes - self._baseline_memory_bytes
        if self._checked_op_count >= _MAX_OPS_PER_PROCESS or growth_bytes > _MAX_MEMORY_GROWTH_BYTES:
            self.close()
