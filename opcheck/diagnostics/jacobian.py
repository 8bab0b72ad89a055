"""Measuring a derivative entry by entry, for diagnoses and plots.

A component index refers to an array flattened to a real vector, in which a complex element has two components.
"""

import numpy as np

from opcheck import wording
from opcheck.diagnostics.budget import count_affordable_points
from opcheck.diagnostics.patterns import GradientTable
from opcheck.execution.derivative import Derivative
from opcheck.execution.named_arrays import select_rows
from opcheck.findings import Plot
from opcheck.numerics.arrays import compute_max_magnitudes, from_real_vectors, promote_to_float64, to_real_vectors
from opcheck.numerics.directions import build_direction
from opcheck.numerics.probes import DirectionalProbes
from opcheck.oracles.derivative_comparison import DerivativeComparison
from opcheck.oracles.oracle import Oracle
from opcheck.oracles.problem import DerivativeProblem

_MAX_PROBES = 2048  # For one table or plot. More rarely change the diagnosis.
_FOREIGN_TABLE_PROBES = 48  # Foreign code is called once for each of a probe's many steps.
_MIN_TABLE_POINTS = 2
_MAX_EVALUATED_ELEMENTS = 2**24  # For one table or plot. This bounds the time and memory for a large op.
_WINDOW_SIZE = 10  # Rows and columns of a heat map that still fit on a page.
_PLOT_SAMPLE_COUNT = 41  # Odd, so that the failing point is one of the samples.


def format_element_name(name: str, batch_array: np.ndarray, component_index: int, is_output: bool = False) -> str:
    """Return a name such as `x[1,2]` or `Re x[0]`. Axis 0 of `batch_array` indexes points."""
    if batch_array.dtype.kind != "c":
        return wording.format_element(name, np.unravel_index(component_index, batch_array.shape[1:]))
    element_index, is_imaginary = divmod(component_index, 2)
    # In JAX's convention, the cotangent 1j selects the negated imaginary part of an output.
    imaginary_label = "-Im" if is_output else "Im"
    return f"{imaginary_label if is_imaginary else 'Re'} {format_element_name(name, batch_array.real, element_index)}"


def measure_gradient_table(
    problem: DerivativeProblem, oracle: Oracle, input_index: int, point_indices: np.ndarray, gradient_magnitude: float
) -> GradientTable | None:
    """Measure the gradient for one input at as many of `point_indices` as the budget allows."""
    component_count = _count_components(problem.parameters[input_index])
    probe_count = _compute_probe_budget(problem, oracle) // 2  # A table has two parts: known and fresh points.
    if problem.derivative.function.capabilities.has_foreign_code:
        probe_count = min(probe_count, max(_FOREIGN_TABLE_PROBES, _MIN_TABLE_POINTS * component_count))
    point_indices = point_indices[: probe_count // component_count]
    point_count = len(point_indices)
    if not point_count:
        return None
    x = problem.parameters[input_index][point_indices]
    probes = problem.build_probes(np.repeat(point_indices, component_count), {}, gradient_magnitude)
    component_indices = np.tile(np.arange(component_count), point_count)
    partials = measure_partials(probes, input_index, component_indices, oracle)
    actual, expected, tolerance = partials.reshape(3, point_count, component_count)
    return GradientTable(
        input_name=problem.input_labels[input_index],
        x=x,
        actual=from_real_vectors(actual, x).conj(),  # JAX's gradient is df/dRe - 1j * df/dIm.
        expected=from_real_vectors(expected, x).conj(),
        tolerance=np.abs(from_real_vectors(tolerance, x)),
        dimension_sizes=_get_dimension_sizes(problem),
    )


def compute_gradient_table(
    problem: DerivativeProblem,
    oracle: Oracle,
    input_index: int,
    point_indices: np.ndarray,
    vjp: Derivative,
    source: str,
) -> GradientTable:
    """Tabulate the gradient for one input against that of another `vjp`, which `source` names."""
    evaluation = problem.evaluation
    rows = slice(point_indices[0], point_indices[0] + 1) if len(point_indices) == 1 else point_indices  # No copy.
    actual = problem.derivative.get_gradient(evaluation.vjp_results, input_index)[rows]
    expected = vjp.get_gradient(vjp.program(select_rows(evaluation.arguments, rows)), input_index)
    tolerance = oracle.relative_tolerance * compute_max_magnitudes(expected)
    return GradientTable(
        input_name=problem.input_labels[input_index],
        x=problem.parameters[input_index][rows],
        actual=promote_to_float64(actual),
        expected=promote_to_float64(expected),
        tolerance=np.broadcast_to(np.expand_dims(tolerance, tuple(range(1, actual.ndim))), actual.shape),
        dimension_sizes=_get_dimension_sizes(problem),
        source=source,
    )


def _get_dimension_sizes(problem: DerivativeProblem) -> dict[str, int]:
    return {name: size for name, size in problem.evaluation.signature.sizes.items() if isinstance(size, int)}


def can_afford_plot(comparison: DerivativeComparison) -> bool:
    problem = comparison.problem
    column_count = min(problem.evaluation.signature.size, _WINDOW_SIZE)
    return _compute_probe_budget(problem, comparison.oracle) >= _WINDOW_SIZE * column_count + _PLOT_SAMPLE_COUNT


def build_plot(comparison: DerivativeComparison, input_index: int, probe: DirectionalProbes) -> Plot:
    """Measure a window of the Jacobian around the entry that `probe` selects, and that entry as its input varies."""
    problem = comparison.problem
    output_index = int(np.argmax([np.abs(to_real_vectors(cotangent)).max() for cotangent in probe.cotangents]))
    cotangent, tangent = probe.cotangents[output_index], probe.directions[input_index]
    row = int(np.abs(to_real_vectors(cotangent)).argmax())
    column = int(np.abs(to_real_vectors(tangent)).argmax())

    rows = select_component_window(cotangent)
    columns = select_component_window(tangent)
    window_probes = _select_output_components(probe, output_index, np.repeat(rows, len(columns)))
    actual, expected, _ = measure_partials(window_probes, input_index, np.tile(columns, len(rows)), comparison.oracle)

    bounds = probe.ranges[input_index]
    failing_value = float(to_real_vectors(probe.inputs[input_index])[0, column])
    samples = failing_value + bounds.unit * np.linspace(-2, 2, _PLOT_SAMPLE_COUNT)
    samples = np.unique(np.clip(samples, bounds.low, bounds.high))
    sweep_probes = _select_output_components(probe, output_index, np.full(len(samples), row))
    sweep_probes = _set_input_component(sweep_probes, input_index, column, samples)
    sweep_columns = np.full(len(samples), column)
    actual_sweep, expected_sweep, _ = measure_partials(sweep_probes, input_index, sweep_columns, comparison.oracle)

    input_name, output_name = problem.input_labels[input_index], problem.derivative.output_names[output_index]
    return Plot(
        rows=[format_element_name(output_name, cotangent, i, is_output=True) for i in rows],
        columns=[format_element_name(input_name, tangent, j) for j in columns],
        rule=list(map(convert_to_json_list, actual.reshape(len(rows), -1))),
        measured=list(map(convert_to_json_list, expected.reshape(len(rows), -1))),
        along=format_element_name(input_name, tangent, column),
        at=failing_value if np.isfinite(failing_value) else 0.0,
        positions=samples.tolist(),
        rule_slopes=convert_to_json_list(actual_sweep),
        measured_slopes=convert_to_json_list(expected_sweep),
    )


def _compute_probe_budget(problem: DerivativeProblem, oracle: Oracle) -> int:
    evaluation = problem.evaluation
    point_count = min(_MAX_EVALUATED_ELEMENTS // evaluation.signature.size, count_affordable_points(evaluation))
    return min(_MAX_PROBES, point_count // oracle.evaluations_per_probe)


def select_input_component(probe: DirectionalProbes, input_index: int, component_index: int) -> DirectionalProbes:
    return _select_input_components(probe, input_index, np.array([component_index]))


def _select_input_components(
    probes: DirectionalProbes, input_index: int, component_indices: np.ndarray
) -> DirectionalProbes:
    x = probes.inputs[input_index]
    tangents = build_direction(_build_one_hot(component_indices, _count_components(x)), x, probes.ranges[input_index])
    return probes.replace_fields(directions={input_index: tangents})


def select_component_window(batch_array: np.ndarray, size: int = _WINDOW_SIZE) -> np.ndarray:
    """Return `size` consecutive component indices around the largest component of a batch of one array."""
    length, center = _count_components(batch_array), int(np.abs(to_real_vectors(batch_array)).argmax())
    start = max(min(center - size // 2, length - size), 0)
    return np.arange(start, min(start + size, length))


def measure_partials(
    probes: DirectionalProbes, input_index: int, component_indices: np.ndarray, oracle: Oracle
) -> np.ndarray:
    """Differentiate by one input component for each probe. Return `[actual, expected, tolerance]`, stacked."""
    probes = _select_input_components(probes, input_index, component_indices)
    expected, error = oracle.estimate_many_derivatives(probes)
    actual = probes.origin.directional_derivative
    tolerance = 2 * error + oracle.compute_tolerance(probes)
    tangent_scales = to_real_vectors(probes.directions[input_index]).sum(1)
    return np.array([actual / tangent_scales, expected / tangent_scales, tolerance / np.abs(tangent_scales)])


def _select_output_components(
    probe: DirectionalProbes, output_index: int, component_indices: np.ndarray
) -> DirectionalProbes:
    """Repeat `probe` with a one-hot cotangent for each of `component_indices`."""
    probes = probe[np.zeros(len(component_indices), int)]
    template = probe.cotangents[output_index]
    cotangents = [np.zeros_like(cotangent) for cotangent in probes.cotangents]
    cotangents[output_index] = from_real_vectors(
        _build_one_hot(component_indices, _count_components(template)), template
    )
    return probes.replace_fields(cotangents=cotangents)


def _set_input_component(
    probes: DirectionalProbes, input_index: int, component_index: int, values: np.ndarray
) -> DirectionalProbes:
    components = to_real_vectors(probes.inputs[input_index]).copy()
    components[:, component_index] = values
    inputs = list(probes.inputs)
    inputs[input_index] = from_real_vectors(components, inputs[input_index])
    return probes.replace_fields(inputs=inputs)


def _count_components(batch_array: np.ndarray) -> int:
    return to_real_vectors(batch_array).shape[1]


def _build_one_hot(indices: np.ndarray, length: int) -> np.ndarray:
    return (np.arange(length) == indices[:, None]).astype(float)


def convert_to_json_list(values: np.ndarray) -> list[float | None]:
    return [value if np.isfinite(value) else None for value in values.tolist()]
