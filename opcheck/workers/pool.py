"""Checking many specs on all cores. Each slot has a thread, which drives one worker at a time."""

import ctypes
import multiprocessing
import queue
import threading
from collections import deque
from collections.abc import Generator, Mapping
from dataclasses import replace

from opcheck.findings import LoadError, Report, Result
from opcheck.settings import get_cpu_count
from opcheck.workers import gpus
from opcheck.workers.messages import Job, OpInfo, SpecInfo
from opcheck.workers.selection import Selection
from opcheck.workers.spec_config import SpecConfig
from opcheck.workers.worker import Worker

_HEARTBEAT_SECONDS = 0.2  # How often the caller can update its progress bar and react to signals.


class Pool:
    def __init__(
        self, selection: Selection, configs: Mapping[str, SpecConfig], jobs: int | None, is_audit: bool, report: Report
    ) -> None:
        """`configs` has an entry for each file of `selection`. `jobs` is the number of workers."""
        self.running_ops: dict[int, str] = {}  # The op's name for each busy slot.
        self.op_indices: dict[tuple[str, str], int] = {}  # The declaration order, by file and op name.
        self._selection = selection
        self._configs = configs
        self._jobs = jobs
        self._is_audit = is_audit
        self._report = report
        self._files = list(selection.files)
        self._next_file_index = 0
        self._pending_ops: dict[str, deque[OpInfo]] = {}  # For each loaded file, in the order of `_files`.
        self._workers: dict[int, Worker] = {}
        self._slot_count = jobs or get_cpu_count()
        self._are_cores_busy = multiprocessing.RawValue(ctypes.c_bool, self._slot_count >= get_cpu_count())
        self._state_changed = threading.Condition()
        # None marks the exit of a thread.
        self._events: queue.SimpleQueue[Result | LoadError | BaseException | None] = queue.SimpleQueue()
        self._is_cancelled = False

    def stream_events(self) -> Generator[Result | LoadError | None]:
        """Yield results as they arrive, and None as a heartbeat. Closing the generator stops every worker."""
        thread_count = self._slot_count
        try:
            for slot in range(thread_count):
                threading.Thread(target=self._run_slot, args=(slot,), daemon=True).start()
            while thread_count:
                try:
                    event = self._events.get(timeout=_HEARTBEAT_SECONDS)
                except queue.Empty:
                    yield None
                    continue
                if isinstance(event, BaseException):
                    raise event
                if event is None:
                    thread_count -= 1
                self._are_cores_busy.value = thread_count >= get_cpu_count()
                yield event
        finally:
            self._cancel_workers()

    def list_preliminary_results(self) -> list[Result]:
        """Return the failures that are confirmed, and are still being shrunk or diagnosed."""
        return [result for worker in list(self._workers.values()) if (result := worker.preliminary_result)]

    def _cancel_workers(self) -> None:
        with self._state_changed:
            self._is_cancelled = True
            self._state_changed.notify_all()
        for worker in list(self._workers.values()):
            worker.cancel()

    def _run_slot(self, slot: int) -> None:
        try:
            while task := self._acquire_task(slot):
                worker, op = task
                if op is None:
                    self._load_file(worker)
                else:
                    self.running_ops[slot] = op.name
                    self._events.put(worker.check_op(op))
                    del self.running_ops[slot]
            if slot in self._workers:
                self._workers[slot].close()
        except BaseException as error:
            self._events.put(error)
        self._events.put(None)

    def _acquire_task(self, slot: int) -> tuple[Worker, OpInfo | None] | None:
        """Return a worker and the op to check, or a worker and None to load its file. Return None when done.

        To minimize imports, a slot prefers an op of the file that it has loaded, then a new file, and only then an op
        of the file with the most pending ops.
        """
        with self._state_changed:
            while not self._is_cancelled and slot < self._slot_count:
                worker = self._workers.get(slot)
                if worker and self._pending_ops[worker.job.file]:
                    return worker, self._pending_ops[worker.job.file].popleft()
                # Until the first file has loaded, it is unknown whether an accelerator limits the slot count.
                can_start = slot < gpus.count_workers_per_gpu() or bool(self._pending_ops)
                if can_start and self._next_file_index < len(self._files):
                    file = self._files[self._next_file_index]
                    self._next_file_index += 1
                    return self._replace_worker(slot, file), None
                if any(self._pending_ops.values()):
                    file = max(self._pending_ops, key=lambda file: len(self._pending_ops[file]))
                    return self._replace_worker(slot, file), self._pending_ops[file].popleft()
                if len(self._pending_ops) == len(self._files):
                    break
                self._state_changed.wait()
        return None

    def _replace_worker(self, slot: int, file: str) -> Worker:
        if slot in self._workers:
            self._workers[slot].close()
        self._workers[slot] = Worker(Job(file, self._configs[file], self._are_cores_busy, self._is_audit, slot))
        return self._workers[slot]

    def _load_file(self, worker: Worker) -> None:
        file = worker.job.file
        file_index = self._files.index(file)
        reply = worker.load_spec()
        with self._state_changed:
            # Files are registered in order, so that sharding and deduplication do not depend on timing.
            self._state_changed.wait_for(lambda: self._is_cancelled or len(self._pending_ops) == file_index)
            if isinstance(reply, SpecInfo):
                ops, errors = self._selection.select_ops(file, reply.ops)
                self._record_devices(reply)
            else:
                ops, errors = [], [reply]
            for op in ops:
                self.op_indices[file, op.name] = len(self.op_indices)
            self._pending_ops[file] = deque(replace(op, explore_share=1 / len(ops) / len(self._files)) for op in ops)
            self._state_changed.notify_all()
        for error in errors:
            self._events.put(error)

    def _record_devices(self, spec: SpecInfo) -> None:
        self._report.device = self._report.device or spec.device
        self._report.jax = spec.jax_version
        if spec.accelerator_count and not self._jobs:
            accelerator_count = max(spec.accelerator_count, len(gpus.list_gpu_ids({})))  # A worker sees only one.
            self._slot_count = min(self._slot_count, gpus.count_workers_per_gpu() * accelerator_count)
