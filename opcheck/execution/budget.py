"""How many evaluations one costly phase of a check may make, from a static estimate of their cost."""

PHASE_SECONDS = 2.5  # In the op's own code, for each of: measuring noise, perturbing inputs, a diagnosis.
_MAX_COUNT = 2**31


def compute_evaluation_budget(seconds_each: float, minimum: int = 1) -> int:
    """Return how many items that each take `seconds_each` fit in one phase."""
    count = PHASE_SECONDS / max(seconds_each, 1e-9)
    return int(max(minimum, min(count, _MAX_COUNT)))
