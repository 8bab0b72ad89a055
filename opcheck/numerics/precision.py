"""The rounding error to expect from a floating-point format, before anything is measured."""

FLOAT64_EPS = 2.0**-52
FLOAT32_EPS = 2.0**-23
GROSS_ERROR = 0.05  # A relative error that rounding does not cause, unless the op is ill-conditioned.

_MIN_ROUNDING_TOLERANCE = 1e-11  # Leaves float64 a margin for long sums and approximated special functions.


def is_half_precision(eps: float) -> bool:
    """Whether `eps` is that of a format with at most 16 bits, or of TF32."""
    return eps >= FLOAT32_EPS**0.5


def get_ulp_count(eps: float) -> int:
    """Return how many roundings one step of an algorithm may be off by. Half precision has no bits to spare."""
    return 1 if is_half_precision(eps) else 4


def get_backward_error_ulps(eps: float) -> int:
    """Rounding inside a stable algorithm is equivalent to perturbing its input by this many units in the last place."""
    return 4 * get_ulp_count(eps)


def compute_rounding_tolerance(eps: float) -> float:
    """Return the relative rounding error of a well-conditioned op: 64 ulps, or 4 in half precision."""
    return max(get_backward_error_ulps(eps) * get_ulp_count(eps) * eps, _MIN_ROUNDING_TOLERANCE)
