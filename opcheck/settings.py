"""The options of a run, and their defaults in `pyproject.toml`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any
lazy import tomllib
lazy from difflib import get_close_matches

from opcheck import cgroups

CHECKS = (
    "signature",
    "purity",
    "optimization",
    "devices",
    "values",
    "gradient",
    "second-order",
    "batching",
    "properties",
)
DEVICES = ("auto", "cpu", "gpu")
REFERENCE_DEVICES = ("auto", "cpu", "target")
SANITIZE_MODES = ("auto", "on", "off")
COMPILE_TARGETS = ("a100", "h100", "b200")
DEFAULT_TIMEOUT = 120.0  # Seconds for one compile or call; long enough for a large XLA program.
MAX_POINTS = 10**7  # A larger count is almost certainly a typo.
_MAX_NUMBER = 2.0**63  # The range of int64, which also rules out infinity.
_MIN_TABLE_NAME_SIMILARITY = 0.8  # Allows one wrong, missing or transposed letter in "opcheck".


class SpecError(ValueError):
    """An invalid spec or option. The message says what to write instead."""


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return min(os.process_cpu_count() or 1, cgroups.read_cpu_limit())


def validate_choices(noun: str, names: Iterable[object], choices: Iterable[str]) -> None:
    """Raise `SpecError` for the first of `names` that is not in `choices`. `noun` says what they are names of."""
    choices = list(choices)
    for name in names:
        if name in choices:
            continue
        matches = get_close_matches(str(name), choices, n=1)
        suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
        raise SpecError(f"There is no {noun} {name!r}.{suggestion} The choices are: {', '.join(choices) or 'none'}.")


def require_number(name: str, value: object, number_type: type, minimum: float, maximum: float = _MAX_NUMBER) -> None:
    """Raise `SpecError` unless `value` is None, or a `number_type` (int or float) from `minimum` to `maximum`."""
    if value is None:
        return
    is_number = isinstance(value, Integral if number_type is int else Real) and not isinstance(value, bool)
    if is_number and minimum <= value <= maximum:  # type: ignore[operator]
        return
    expected_type = "an integer" if number_type is int else "a number"
    expected_range = f"from {minimum} to {maximum:,}" if maximum < _MAX_NUMBER else f"of at least {minimum}"
    raise SpecError(f"{name} must be {expected_type} {expected_range}, not {value!r}.")


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    checks: tuple[str, ...] = CHECKS
    points: int | None = None
    seed: int = 0
    jobs: int | None = None
    timeout: float | None = None
    memory: float | None = None  # Gigabytes for one worker.
    strict: bool = False
    cache: bool = True
    reference_device: str = "auto"
    sanitize: str = "auto"
    compile_for: str | None = None
    explore: float | None = None  # Seconds of search after the fixed points.
    source: tuple[str, ...] = ()  # The packages or directories whose rules fail an audit or a recorded run.
    ignore: tuple[str, ...] = ()  # The rules that are not meant to be the derivative.

    def __post_init__(self) -> None:
        checks = self.checks.replace(",", " ").split() if isinstance(self.checks, str) else self.checks
        if not checks or not isinstance(checks, list | tuple):
            raise SpecError(f"checks must name at least one of: {', '.join(CHECKS)}.")
        object.__setattr__(self, "checks", tuple(checks))
        validate_choices("check", self.checks, CHECKS)
        validate_choices("device", [self.device], DEVICES)
        validate_choices("reference device", [self.reference_device], REFERENCE_DEVICES)
        validate_choices("sanitize mode", [self.sanitize], SANITIZE_MODES)
        validate_choices("GPU to compile for", [] if self.compile_for is None else [self.compile_for], COMPILE_TARGETS)
        require_number("points", self.points, int, 1, MAX_POINTS)
        require_number("seed", self.seed, int, 0)
        require_number("jobs", self.jobs, int, 1)
        require_number("timeout", self.timeout, float, 0.01)
        require_number("memory", self.memory, float, 0.1)
        require_number("explore", self.explore, float, 0)
        for option in ("source", "ignore"):
            names = getattr(self, option)
            if not isinstance(names, list | tuple) or not all(name and isinstance(name, str) for name in names):
                raise SpecError(f'{option} must be a list of names, such as ["name"], not {names!r}.')
            object.__setattr__(self, option, tuple(names))
        for flag in ("strict", "cache"):
            if not isinstance(getattr(self, flag), bool):
                raise SpecError(f"{flag} must be true or false, not {getattr(self, flag)!r}.")

    @classmethod
    def from_project(cls, *directories: Path) -> Settings:
        """Read the nearest `[tool.opcheck]` table at or above the first of `directories` that has one."""
        ancestors = [ancestor for directory in directories for ancestor in (directory, *directory.parents)]
        for path in filter(Path.is_file, (ancestor / "pyproject.toml" for ancestor in ancestors)):
            try:
                table = _read_settings_table(path)
                if table is not None:
                    return cls(**table)
            except (ValueError, OSError, TypeError, AttributeError) as error:
                raise SpecError(f"{path}: {error}") from None
        return cls()

    def apply_options(self, options: Mapping[str, Any]) -> Settings:
        """Return a copy with each of `options` that is not None."""
        return replace(self, **{name: value for name, value in options.items() if value is not None})


def _read_settings_table(path: Path) -> dict[str, Any] | None:
    document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    setting_names = [field.name for field in fields(Settings)]
    for table_name, table in _iterate_tables(document):
        last_key = table_name.rpartition(".")[2].lower()
        is_similar = get_close_matches(last_key, ["opcheck"], cutoff=_MIN_TABLE_NAME_SIMILARITY)
        # Another tool may have a similar name, so the table must also contain one of opcheck's settings.
        if table_name != "tool.opcheck" and is_similar and table.keys() & setting_names:
            raise SpecError(f"opcheck does not read [{table_name}]. Did you mean [tool.opcheck]?")
    settings_table = document.get("tool", {}).get("opcheck")
    validate_choices("[tool.opcheck] setting", settings_table or (), setting_names)
    return settings_table


def _iterate_tables(document: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the dotted name and the content of each table in the first two levels of `document`."""
    for name, table in document.items():
        if isinstance(table, dict):
            yield name, table
            yield from ((f"{name}.{key}", value) for key, value in table.items() if isinstance(value, dict))
