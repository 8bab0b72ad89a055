"""A batch of valid points of one signature."""

import zlib
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from opcheck.execution.named_arrays import NamedArrays, select_rows
from opcheck.generation.signature import Points


class Depth(IntEnum):
    """How many compiles the checks may spend on a batch."""

    TRACE_ONLY = 0  # None.
    STANDARD = 1  # The one float64 program that the value and gradient checks share.
    THOROUGH = 2  # Every check may compile programs of its own.


@dataclass(frozen=True, eq=False)
class Batch:
    points: Points  # The signature, and the parameters as they were drawn, before any `via`.
    arguments: NamedArrays  # What the op is called with.
    seed: tuple[int, ...]
    depth: Depth
    repeat_count: int = 1  # A few points are tiled, so that each meets several cotangents and directions.
    has_new_graph: bool = True  # False if an earlier thorough batch traced to the same equations, shapes aside.
    is_optional: bool = False  # Whether its signature meets no requirement of the declaration.
    is_first: bool = True  # False for the later batches of a generated signature.
    is_replay: bool = False  # Whether it is run only because an earlier run saved a failure.

    def __len__(self) -> int:
        return len(self.points)

    @property
    def distinct_count(self) -> int:
        return len(self) // self.repeat_count

    @property
    def is_thorough(self) -> bool:
        return self.depth is Depth.THOROUGH

    def select_rows(self, rows: Any) -> Batch:
        return replace(self, points=self.points[rows], arguments=select_rows(self.arguments, rows), repeat_count=1)

    def create_rng(self, purpose: str) -> np.random.Generator:
        """Return a generator for one `purpose`, so that its draws do not depend on which other checks have run."""
        return np.random.default_rng([*self.seed, zlib.crc32(purpose.encode())])
