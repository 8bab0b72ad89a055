"""Locating the function that computes a custom derivative, which is where a wrong gradient is fixed."""

import inspect
import re
from typing import NamedTuple

from opcheck import wording
from opcheck.ir.compat_diagnostics import get_backward_source_info
from opcheck.ir.graph import Eqn
from opcheck.spec.op import Op

_SOURCE_INFO_PATTERN = re.compile(r"(?P<name>.*?) at (?P<file>.*):(?P<line>\d+)")


class FunctionSource(NamedTuple):
    name: str
    file: str
    line: int

    def __str__(self) -> str:
        location = wording.format_source_location(self.file, self.line)
        return f"its rule at {location}" if self.name in ("_", "<lambda>") else f"its rule {self.name} ({location})"


def locate_backward_function(eqn: Eqn) -> FunctionSource | None:
    match = _SOURCE_INFO_PATTERN.fullmatch(get_backward_source_info(eqn) or "")
    return FunctionSource(match["name"], match["file"], int(match["line"])) if match else None


def locate_declared_rule(op: Op, is_reverse: bool) -> FunctionSource | None:
    kinds = ("grad", "jvp") if is_reverse else ("jvp", "grad")
    rule = inspect.unwrap(next(op.rules[kind] for kind in kinds if kind in op.rules))
    rule = getattr(rule, "func", rule)  # Of a `functools.partial`.
    code = getattr(rule, "__code__", None)
    return FunctionSource(code.co_name, code.co_filename, code.co_firstlineno) if code else None
