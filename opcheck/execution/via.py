"""The `via` maps, from drawn parameters onto constrained sets. They run in float64, so that steps stay in the sets."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from opcheck.execution.evaluator import Precision
from opcheck.execution.named_arrays import NamedArrays, cast_arrays, get_tangent_name, select_names
from opcheck.execution.placement import DevicePlacement
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.generation.signature import Signature
from opcheck.journal import UserCodeError
from opcheck.numerics.arrays import Arrays
from opcheck.numerics.directions import Directions
from opcheck.settings import SpecError


class ViaMap:
    """The map from the parameters of a signature to the op's arguments. It is the identity for a leaf without `via`."""

    def __init__(self, signature: Signature, placement: DevicePlacement) -> None:
        self.mapped_leaves = {index: leaf for index, leaf in enumerate(signature.leaves) if leaf.via}
        self.mapped_names = [leaf.name for leaf in self.mapped_leaves.values()]
        parameter_types = frozendict(
            {leaf.name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in signature.leaves}
        )
        self.argument_types = parameter_types
        if not self.mapped_leaves:
            return
        floating_names = [leaf.name for leaf in self.mapped_leaves.values() if leaf.is_floating]
        tangent_types = {get_tangent_name(name): parameter_types[name] for name in floating_names}
        input_types = select_names(parameter_types, self.mapped_names) | tangent_types
        try:
            self._evaluator = TracedEvaluator(self._compute_jvp, input_types, placement, "forward")
        except UserCodeError as raised:
            first_line = str(raised.error).partition("\n")[0]
            raise SpecError(
                "via must be a JAX function from one array to one array, "
                f"but it raised {type(raised.error).__name__}: {first_line}"
            ) from None
        self.argument_types |= select_names(self._evaluator.output_types, self.mapped_names)

    def compute_arguments(self, parameters: Arrays) -> NamedArrays:
        arguments, _ = self.map_probes(parameters, {})
        return cast_arrays(frozendict(zip(self.argument_types, arguments)), self.argument_types)

    def map_probes(self, parameters: Arrays, directions: Directions) -> tuple[Arrays, Directions]:
        """Map points and directions among the parameters to points and directions among the arguments."""
        if not self.mapped_leaves:
            return parameters, directions
        inputs = {}
        for index, leaf in self.mapped_leaves.items():
            inputs[leaf.name] = parameters[index]
            inputs[get_tangent_name(leaf.name)] = directions.get(index, np.zeros_like(parameters[index]))
        results = self._evaluator.evaluate_batch(frozendict(inputs), Precision.HIGHEST)

        arguments, mapped_directions = list(parameters), dict(directions)
        for index, leaf in self.mapped_leaves.items():
            arguments[index] = results[leaf.name]
            if index in directions:
                mapped_directions[index] = results[get_tangent_name(leaf.name)]
        return arguments, mapped_directions

    def _compute_jvp(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        results = {}
        for leaf in self.mapped_leaves.values():
            tangent_name = get_tangent_name(leaf.name)
            if leaf.is_floating:
                value, results[tangent_name] = jax.jvp(leaf.via, (arrays[leaf.name],), (arrays[tangent_name],))
            else:
                value = leaf.via(arrays[leaf.name])
            if not isinstance(value, jax.Array):
                raise TypeError("its result is not an array")
            results[leaf.name] = value
        return results
