"""The `uses` of a report: each way to call an op, with "checked" or the reason why it was not."""

from opcheck.checks import second_order
from opcheck.checks.uses import call_uses, cotangent_uses, empty_outputs, forward_mode
from opcheck.findings import USE_CHECKED
from opcheck.runner.statistics import CoverageStatistics
from opcheck.spec.op import Op

_MAIN_USES = {"vjp": "gradient", "vmap": "batching"}  # Each is checked if its check has evaluated a point.


def summarize_uses(op: Op, statistics: CoverageStatistics, skip_reasons: dict[str, str]) -> dict[str, str]:
    """`skip_reasons` is by check. It applies to the uses for which their check recorded no status."""
    use_names_by_check = {
        "gradient": [
            "vjp",
            forward_mode.USE_NAME,
            *(use.name for use in call_uses.GRADIENT_USES),
            *cotangent_uses.USE_NAMES,
            empty_outputs.USE_NAME,
        ],
        "second-order": [
            second_order.REVERSE_USE,
            second_order.FORWARD_USE,
            *map(second_order.get_use_name, range(3, op.order + 1)),
        ],
        "batching": ["vmap", *(use.name for use in call_uses.BATCHING_USES)],
    }
    main_statuses = {name: USE_CHECKED for name, check in _MAIN_USES.items() if check in statistics.points_by_check}
    statuses = main_statuses | statistics.uses
    return {
        name: statuses.get(name) or skip_reasons.get(check, "it was not reached")
        for check, names in use_names_by_check.items()
        for name in names
    }
