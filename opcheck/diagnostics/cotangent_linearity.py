"""Recognizing and plotting a rule that is not linear in its cotangent. Such a rule has no Jacobian to plot."""

import numpy as np

from opcheck.diagnostics import jacobian
from opcheck.findings import Plot
from opcheck.numerics.probes import DirectionalProbes
from opcheck.oracles.oracle import Oracle

_FACTORS = np.array([-1, 0.5, 2.0**7, 2.0**-7, 2.0**-20])  # Powers of two scale a linear rule without rounding.
_PLOTTED_FACTORS = np.array([1, *_FACTORS])
_SWEEP_FACTORS = np.linspace(-2, 2, 41)
_MAX_COLUMNS = 6

INDEPENDENT_DIAGNOSIS = "The rule does not depend on the cotangent. Multiply by g."
OFFSET_DIAGNOSIS = "The rule is not linear in its cotangent: it is not zero for g = 0. Multiply every term by g."


def is_independent_of_cotangent(probe: DirectionalProbes) -> bool:
    actual = probe.origin.directional_derivative[0]
    scaled = _scale_cotangents(probe, _FACTORS[:2]).origin.directional_derivative
    return bool(actual and (scaled == actual).all())


def describe_nonlinearity(probe: DirectionalProbes, discrepancy: float, is_float64: bool) -> str | None:
    """Return a diagnosis if scaling the cotangent of `probe` reveals an error as large as its `discrepancy`."""
    factors = _FACTORS if is_float64 else _FACTORS[:-1]  # A tiny cotangent underflows in half precision.
    offset, *scaled = _scale_cotangents(probe, np.array([0, *factors])).origin.directional_derivative
    if np.isfinite(offset) and abs(offset) > discrepancy / 2:
        return OFFSET_DIAGNOSIS
    deviations = np.abs(scaled / factors - probe.origin.directional_derivative[0])
    for factor in factors[np.isfinite(deviations) & (deviations > discrepancy / 2)]:
        return (
            f"The rule is not linear in its cotangent: its result for {factor:.3g} * g is not {factor:.3g} times "
            "that for g. Look for a clip, a threshold or a normalization of g."
        )
    return None


def build_cotangent_plot(
    probe: DirectionalProbes, expected_derivative: float, input_index: int, input_name: str, oracle: Oracle
) -> Plot:
    """Tabulate the gradient over the cotangent's factor, which must be equal for every factor, and sweep the factor."""
    tangent = probe.directions[input_index]
    columns = jacobian.select_component_window(tangent, _MAX_COLUMNS)
    factors = np.repeat(_PLOTTED_FACTORS, len(columns))
    probes = _scale_cotangents(probe, factors)
    partials = jacobian.measure_partials(probes, input_index, np.tile(columns, len(_PLOTTED_FACTORS)), oracle)
    actual, expected, _ = (partials / factors).reshape(3, len(_PLOTTED_FACTORS), len(columns))
    sweep = _scale_cotangents(probe, _SWEEP_FACTORS).origin.directional_derivative
    return Plot(
        rows=[f"c = {factor:.3g}" for factor in _PLOTTED_FACTORS],
        columns=[jacobian.format_element_name(input_name, tangent, column) for column in columns],
        rule=list(map(jacobian.convert_to_json_list, actual)),
        measured=list(map(jacobian.convert_to_json_list, expected)),
        along="c",
        at=1.0,
        positions=_SWEEP_FACTORS.tolist(),
        rule_slopes=jacobian.convert_to_json_list(sweep),
        measured_slopes=jacobian.convert_to_json_list(expected_derivative * _SWEEP_FACTORS),
        varies_cotangent=True,
    )


def _scale_cotangents(probe: DirectionalProbes, factors: np.ndarray) -> DirectionalProbes:
    """Return a copy of one probe for each of `factors`."""
    cotangents = [np.multiply.outer(factors, cotangent[0]) for cotangent in probe.cotangents]
    return probe.tile_probes(len(factors)).replace_fields(cotangents=cotangents)
