"""Input descriptions for `opcheck init`, from the values that reach each rule in a run of a script."""

import math
import shlex
from collections import defaultdict
from pathlib import Path

import numpy as np

from opcheck.array_types import is_inexact, is_key
from opcheck.auditing.flat_call import FlatCall
from opcheck.auditing.session import RecordingSession
from opcheck.auditing.sites import RuleUsage, Variant
from opcheck.commands.script import Script
from opcheck.settings import Settings, SpecError

type RecordedInputs = dict[str, str]  # The source text of a description, by parameter name.

_BOUND_DIGITS = 2


def record_script(command: str, module_name: str) -> dict[str, RuleUsage]:
    """Return the usage of each rule by its name. `command` is what follows `python` on a command line."""
    try:
        words = shlex.split(command)
        is_module = words[:1] == ["-m"]
        name, *args = words[is_module:]
    except ValueError:
        raise SpecError(f"--record takes a script and its arguments, such as 'train.py 5', not {command!r}.") from None
    script = Script(name, args, is_module)
    session = RecordingSession(Settings(source=(module_name,)), Path.cwd())
    session.start_recording()
    try:
        status = script.run_script()
        usages = {rule.name: usage for rule, usage in session.collect_usages().items()}
    finally:
        session.stop_recording()
    if status and not usages:
        raise SpecError(f"{script.name} exited with status {status} before it reached a custom rule.")
    return usages


def describe_recorded_inputs(usage: RuleUsage) -> RecordedInputs:
    """Describe the shapes of the first call, with the ranges and static values of all calls that have those shapes."""
    calls = {
        variant: variant.call
        for variant in usage.variants.values()
        if isinstance(variant.call, FlatCall) and variant.has_samples
    }
    if not calls:
        return {}
    first = next(iter(calls))
    variants = [variant for variant in calls if _list_shapes(variant) == _list_shapes(first)]
    static_values = defaultdict(list)
    for variant in variants:
        for name, text in calls[variant].format_static_arguments().items():
            static_values[name].append(text)
    descriptions = {name: f"static({', '.join(dict.fromkeys(texts))})" for name, texts in static_values.items()}
    columns = zip(*(sample.arrays for variant in variants for _, sample in variant.list_samples()))
    for name, column, decode in zip(calls[first].list_array_names(), columns, first.decoders):
        key = decode(column[0])
        descriptions[name] = f"keys({key.shape or ''})" if is_key(key) else _describe_arrays(np.stack(column))
    return descriptions


def _list_shapes(variant: Variant) -> list[tuple[int, ...]]:
    _, sample = variant.list_samples()[0]
    return [array.shape for array in sample.arrays]


def _describe_arrays(values: np.ndarray) -> str:
    options = [str(values.shape[1:])]
    if values.dtype == bool:
        return f"bools({options[0]})"
    is_floating = is_inexact(values.dtype)
    finite = values[np.isfinite(values)].real.astype(float)
    if finite.size and not is_floating:
        options += [f"min={int(finite.min())}", f"max={int(finite.max())}"]
    elif finite.size and finite.min() < finite.max():  # An input with equal bounds would not be differentiated.
        options += [f"min={-_round_up(-finite.min()):g}", f"max={_round_up(finite.max()):g}"]
    if values.dtype.name not in ("float32", "int32"):
        options.append(f'dtype="{values.dtype.name}"')
    return f"{'floats' if is_floating else 'ints'}({', '.join(options)})"


def _round_up(value: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(abs(value) or 1)) + 1 - _BOUND_DIGITS)
    return math.ceil(value / unit) * unit
