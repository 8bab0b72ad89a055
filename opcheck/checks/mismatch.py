"""An element in which two computations of an output or a gradient differ."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opcheck import wording
from opcheck.array_text import format_array
from opcheck.execution.named_arrays import get_tangent_name

_MAX_COTANGENTS_SHOWN = 4


@dataclass(frozen=True)
class Mismatch:
    row: int
    name: str  # Of the output, its tangent or the gradient.
    index: tuple[int, ...]
    actual: complex
    expected: complex
    input_name: str | None = None  # Set if it is a gradient.
    cotangents: Sequence[np.ndarray] = ()

    @property
    def description(self) -> str:
        if self.input_name:
            return f"the gradient for {self.input_name}"
        return "the output's tangent" if self.name.startswith(get_tangent_name("")) else "the output"

    def format_evidence(self, actual_label: str, expected_label: str) -> list[str]:
        element = wording.format_element(self.name, self.index)
        expected = f"{expected_label} {wording.format_number(self.expected)}"
        actual = f"{actual_label} {wording.format_number(self.actual)}"
        cotangent_lines = [f"g = {format_array(cotangent)}" for cotangent in self.cotangents[:_MAX_COTANGENTS_SHOWN]]
        return [f"{element}    {expected}    {actual}", *cotangent_lines]
