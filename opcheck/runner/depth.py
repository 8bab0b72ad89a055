"""Choosing the generated signatures that are checked at depth `THOROUGH`."""

from collections.abc import Hashable

from opcheck.execution.evaluation import is_large
from opcheck.execution.op_instance import OpInstance
from opcheck.generation.plan import Plan, PointSource
from opcheck.runner.cost import list_graphs

_LONG_SUM_SIZE = 256  # From about this many terms, a running sum in bfloat16 stops growing.
_MAX_THOROUGH_SIGNATURES = 6


class DepthSelector:
    def __init__(self, plan: Plan) -> None:
        self._largest_source = _find_largest_source(plan)
        self._seen_features: set[Hashable] = set()
        self._thorough_graphs: set[Hashable] = set()
        # Counted in advance, since required signatures with new features may run before them.
        self._remaining_count = _MAX_THOROUGH_SIGNATURES - sum(map(self.is_always_thorough, plan.generated_sources))

    def is_always_thorough(self, source: PointSource) -> bool:
        return source.is_leading or source is self._largest_source

    def has_new_features(self, instance: OpInstance) -> bool:
        return not _get_features(instance) <= self._seen_features

    def select_thorough(self, instance: OpInstance, source: PointSource) -> bool:
        is_new = self.has_new_features(instance)
        self._seen_features |= _get_features(instance)
        if self.is_always_thorough(source):
            return True
        if is_new:
            self._remaining_count -= 1
        return is_new and self._remaining_count >= 0

    def register_graph(self, instance: OpInstance) -> bool:
        """Return whether no earlier thorough signature had the same dtypes, static values and equations.

        A large signature gets fewer checks, so it does not stand for a small one.
        """
        key = (instance.signature.variant, *(graph.arithmetic_primitives for graph in list_graphs(instance)))
        entry = key, is_large(instance.signature)
        is_new = self._thorough_graphs.isdisjoint({entry, (key, False)})
        self._thorough_graphs.add(entry)
        return is_new


def _find_largest_source(plan: Plan) -> PointSource | None:
    """Return the largest required signature if `dims` make it large, since long sums overflow and lose digits."""
    required = [source for source in plan.generated_sources if source.requirements]
    largest = max(required, key=lambda source: source.signature.size, default=None)
    return largest if plan.op.dims and largest and largest.signature.size >= _LONG_SUM_SIZE else None


def _get_features(instance: OpInstance) -> set[Hashable]:
    """Return what distinguishes a signature, shapes aside: its dtypes and static values, and its sets of primitives."""
    primitive_sets = tuple(frozenset(graph.arithmetic_primitives) for graph in list_graphs(instance))
    return {instance.signature.variant, primitive_sets}
