"""A finding as a script that shows its fault in plain JAX. It is built from the finding's data alone."""

import io
from importlib.resources import files
from string import Template

import numpy as np

from opcheck.array_text import format_array_literal
from opcheck.findings import Finding, Reproducer
from opcheck.plain_text import format_finding_lines

FAULT_LINE = "The fault is present."  # A script that prints this has not merely failed to run.
_MAX_LITERAL_ELEMENTS = 1024  # A larger array is stored in a file beside the script.

# The comparisons that are one call of `report_difference`, with its arguments.
_DIFFERENCES = {
    "reference": '"op", compute_outputs(inputs), "reference", compute_outputs(inputs, function.reference)',
    "forward": '"under jax.vjp", linearize(jax.vjp, compute_outputs, inputs, WRT)[0], "plain", compute_outputs(inputs)',
    "jit": '"under jax.jit", jax.jit(compute_results)(inputs), "eager", compute_results(inputs)',
    "precision": '"own dtypes", compute_gradients(inputs), "float64, as recorded", float64_gradients',
    "repeat": '"second call", compute_results(inputs), "first call", compute_results(inputs)',
    "vmap": '"jax.vmap", jax.vmap(compute_results, [AXES])(batch), "loop", jax.lax.map(compute_results, loop)',
}


def format_reproducer(finding: Finding, stem: str) -> dict[str, bytes]:
    """Return the content of `<stem>.py`, and of `<stem>.npz` if there are large arrays, by file name."""
    reproducer = finding.reproducer
    assert reproducer
    array_lines, large_arrays = _format_arrays(reproducer)
    summary = format_finding_lines(finding.replace_fields(example=None, replay=None))
    script = Template(_read_template("script")).substitute(
        summary="\n".join(f"#{line}" for line in [f"  {finding.kind}", *summary]),
        constants="\n".join(f"{name} = {value!r}" for name, value in reproducer.constants.items()),
        stand_in=_read_template("stand_in") if reproducer.needs_stand_in else "",
        loader=reproducer.loader,
        arrays="\n".join(array_lines),
        call=reproducer.call,
        comparison=_format_comparison(reproducer.comparison),
        fault_line=FAULT_LINE,
    )
    contents = {f"{stem}.py": script.encode()}
    if large_arrays:
        np.savez_compressed(buffer := io.BytesIO(), **large_arrays)
        contents[f"{stem}.npz"] = buffer.getvalue()
    return contents


def _read_template(name: str) -> str:
    return files(__package__).joinpath("templates", f"{name}.txt").read_text(encoding="utf-8")


def _format_comparison(name: str) -> str:
    if name not in _DIFFERENCES:
        return _read_template(name)
    return f"{_read_template('difference')}\n\ndef find_fault():\n    return report_difference({_DIFFERENCES[name]})\n"


def _format_arrays(reproducer: Reproducer) -> tuple[list[str], dict[str, np.ndarray]]:
    """Return an assignment for each list of arrays, and the bytes of the arrays that have no literal."""
    lines, large_arrays = [], {}
    for name, arrays in reproducer.arrays.items():
        expressions = []
        for index, array in enumerate(arrays):
            if array.size <= _MAX_LITERAL_ELEMENTS:
                expressions.append(format_array_literal(array, "np"))
            else:
                key = f"{name}_{index}"
                large_arrays[key] = array.ravel().view(np.uint8)  # NumPy's format cannot name bfloat16.
                expressions.append(f"archive[{key!r}].view({array.dtype.name!r}).reshape({array.shape})")
        lines.append(f"{name} = [{', '.join(expressions)}]")
    archive_lines = ['archive = np.load(Path(__file__).with_suffix(".npz"))'] if large_arrays else []
    return archive_lines + lines, large_arrays
