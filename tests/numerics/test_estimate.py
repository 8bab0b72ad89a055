import numpy as np
import pytest

from opcheck.numerics.estimate import Estimate, Status

CONFIRMED, REFUTED, UNDECIDED = (True, False), (False, True), (False, False)


@pytest.mark.parametrize(
    ("expected", "actual", "status", "outcome"),
    [
        ((1.0, 0.25), (1.5, 0.25), Status.CONVERGED, CONFIRMED),
        ((1.0, 0.25), (1.5, 0.125), Status.CONVERGED, REFUTED),
        ((1.0, 0.25), (np.nan, 0.0), Status.CONVERGED, REFUTED),
        ((1.0, 0.25, True), (1.0, 0.0), Status.NONSMOOTH, UNDECIDED),
        ((1.0, 0.25, True), (9.0, 0.0), Status.NONSMOOTH, UNDECIDED),
        ((1.0, np.inf), (9.0, 0.0), Status.NONSMOOTH, UNDECIDED),
        ((np.nan, 0.0), (1.0, 0.0), Status.NONFINITE, UNDECIDED),
    ],
)
def test_only_a_converged_estimate_confirms_or_refutes(expected, actual, status, outcome):
    expected, actual = (Estimate(np.array([value]), *rest) for value, *rest in (expected, actual))
    assert expected.status.item() == status
    assert (expected.confirms(actual).item(), expected.refutes(actual).item()) == outcome
