"""A worker's current stage and inputs, kept in shared memory so that they can be read after a crash or a hang."""

import pickle
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

STAGES = ("idle", "import", "checking", "trace", "compile", "forward", "backward", "property", "assume")
BUFFER_BYTES = 2**20  # Bytes of shared memory. A larger batch is recorded in parts.
# The stage's start time, its index in STAGES, the row of the batch, and the length of the pickled record.
_HEADER = struct.Struct("=dqqq")


class UserCodeError(Exception):
    """The user's code raised `error`. `point` holds the input arrays, if they are known."""

    def __init__(self, stage: str, error: BaseException, point: Sequence[Any] | None = None) -> None:
        super().__init__(stage, error)
        self.stage = stage
        self.error = error
        self.point = point
        # The part of the spec that raised, as a message names it.
        self.component = {"property": "a property", "assume": "assume"}.get(stage, "the op")


class CallLimitError(BaseException):
    """`Journal.max_call_count` was exceeded. Not an `Exception`, so that no handler attributes it to the op."""


@dataclass(frozen=True)
class JournalEntry:
    stage: str
    elapsed_seconds: float
    signature: str = ""
    inputs: dict[str, Any] | None = None


class Journal:
    """A header, followed by a pickled record of the signature and the batch. A worker writes; its parent reads."""

    def __init__(self, buffer: Any = None) -> None:
        self._buffer = memoryview(buffer if buffer is not None else bytearray(BUFFER_BYTES)).cast("B")
        self._signature = ""
        self._input_names: Sequence[str] = ()
        self._record_length = 0
        self.call_count = 0  # Of the stages "forward" and "backward".
        self.max_call_count: int | None = None

    def record_signature(self, signature: str, input_names: Sequence[str]) -> None:
        """Record the signature of the following stages, and clear the batch."""
        self._signature = signature
        self._input_names = input_names
        self.record_batch(())

    def record_batch(self, arrays: Sequence[Any]) -> None:
        """Record the inputs of the following calls. `arrays` must take less than half of the buffer."""
        record = pickle.dumps((self._signature, dict(zip(self._input_names, arrays))))
        if len(record) > BUFFER_BYTES - _HEADER.size:
            record = b""
        self._record_length = len(record)
        self._buffer[_HEADER.size : _HEADER.size + len(record)] = record
        self.begin_stage("checking")

    def begin_stage(self, stage: str, row: int = -1) -> None:
        """Restart the timer for `stage`. `row` indexes the recorded batch, or is -1 if no single point is running."""
        if stage in ("forward", "backward"):
            if self.call_count == self.max_call_count:
                raise CallLimitError
            self.call_count += 1
        # Not `pack_into`, which first writes zeros that the parent could read as an expired start time.
        self._buffer[: _HEADER.size] = _HEADER.pack(time.monotonic(), STAGES.index(stage), row, self._record_length)

    def read_header(self) -> JournalEntry:
        """Return the stage and its duration. Safe while the worker is running."""
        start_time, stage_index, _, _ = _HEADER.unpack_from(self._buffer)
        return JournalEntry(STAGES[stage_index], time.monotonic() - start_time)

    def read_entry(self) -> JournalEntry:
        """Return the header with the signature and inputs. The worker must have stopped."""
        header = self.read_header()
        _, _, row, record_length = _HEADER.unpack_from(self._buffer)
        try:
            signature, arrays = pickle.loads(self._buffer[_HEADER.size : _HEADER.size + record_length])
            inputs = {name: array[row] for name, array in arrays.items()} if row >= 0 else None
        except Exception:  # There is no record yet, or the worker was killed while writing one.
            return header
        return JournalEntry(header.stage, header.elapsed_seconds, signature, inputs)


current = Journal()  # A worker replaces this with a journal in shared memory.


@contextmanager
def attribute_errors_to(component: str) -> Iterator[None]:
    """Attribute the user's exceptions in this block to `component`, such as "the reference", instead of the op."""
    try:
        yield
    except UserCodeError as error:
        error.component = component
        raise


@contextmanager
def track_stage(name: str) -> Iterator[None]:
    """Record that this block runs the user's code, and wrap its exceptions with the stage's `name`."""
    current.begin_stage(name)
    try:
        yield
    except UserCodeError:
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(name, error) from error
    finally:
        current.begin_stage("checking")
