"""The first call of foreign code at a signature. Autotuning and lazy initialization make it differ from later ones."""

from dataclasses import dataclass

import numpy as np

from opcheck.execution.named_arrays import NamedArrays, NamedTypes, Program, cast_arrays


@dataclass(frozen=True)
class FirstCall:
    program: Program
    arguments: NamedArrays  # A batch of one point.
    results: NamedArrays


def create_sample_arrays(types: NamedTypes) -> NamedArrays:
    """Return one point of fixed values in [0.5, 2). A constant cotangent gives a softmax a gradient of zero."""
    rng = np.random.default_rng(0)
    return cast_arrays(frozendict({name: rng.uniform(0.5, 2, (1, *aval.shape)) for name, aval in types.items()}), types)
