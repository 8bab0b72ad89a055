"""An op at one signature: its evaluators, its reference and surrogate, and the points at which it may be called."""

import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType

from opcheck import journal
from opcheck.execution.bound_function import BoundFunction
from opcheck.execution.dispatch import call_each_point
from opcheck.execution.meshes import place_on_mesh
from opcheck.execution.named_arrays import (
    NamedArrays,
    NamedTypes,
    Program,
    count_rows,
    fill_arrays,
    select_rows,
)
from opcheck.execution.placement import DevicePlacement
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.execution.via import ViaMap
from opcheck.generation.signature import Points, Signature
from opcheck.ir.compat_sharding import SHARD_MAP
from opcheck.journal import UserCodeError, attribute_errors_to
from opcheck.numerics.arrays import find_finite_rows
from opcheck.spec.op import Op

_X64_DTYPES = ("float64", "complex128", "int64", "uint64")
_AXIS_TYPE_ERROR = re.compile(r"\b(Auto|Explicit)\b")  # JAX names the axis type where `reshard` and the like reject it.


class OpInstance(BoundFunction):
    """It holds everything that is compiled for the signature, which all batches of that signature share."""

    def __init__(
        self, op: Op, signature: Signature, placement: DevicePlacement, needs_target_run: bool = False
    ) -> None:
        needs_x64 = any(leaf.dtype.name in _X64_DTYPES for leaf in signature.leaves)
        placement = replace(placement, x64=needs_x64 or jax.enable_x64.value)
        mesh = None if op.host else signature.mesh or op.mesh
        self._bind_op(op, signature, place_on_mesh(placement, mesh))
        if isinstance(mesh, Mapping) and self._needs_explicit_axes():
            vars(self).clear()  # Discards the evaluators that were traced with Auto axes.
            self._bind_op(op, signature, place_on_mesh(placement, mesh, AxisType.Explicit))
        self.needs_target_run = needs_target_run  # Whether it runs on the target device even if it is not thorough.

    def _needs_explicit_axes(self) -> bool:
        try:
            self.build_evaluators()
        except UserCodeError as raised:  # A check will raise any other error again, and report it.
            return bool(_AXIS_TYPE_ERROR.search(str(raised.error)))
        return False

    def _bind_op(self, op: Op, signature: Signature, placement: DevicePlacement) -> None:
        self.signature = signature
        self.record_signature()
        self.via = ViaMap(signature, placement)
        empty_sample = fill_arrays(self.via.argument_types, row_count=0, value=0)
        super().__init__(op, signature, placement, empty_sample, function=op, is_host=op.host)
        self._cache: dict[Hashable, Any] = {}

    def record_signature(self) -> None:
        """Write the signature to the journal, so that a crash or a timeout is reported with it."""
        journal.current.record_signature(str(self.signature), self.signature.names)

    @property
    def is_sharded(self) -> bool:
        """Whether the op runs under a mesh, or calls `shard_map` with one of its own."""
        forward = self.forward
        has_shard_map = isinstance(forward, TracedEvaluator) and SHARD_MAP in forward.graph.primitives
        return has_shard_map or self.placement.mesh is not None

    def get_cached[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """Return `build()`, calling it once for each `key`. Checks keep their own evaluators and programs here."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    @cached_property
    def surrogate(self) -> BoundFunction | None:
        if not self.op.surrogate:
            return None
        surrogate = self._bind_trusted_function(self.op.surrogate)
        with attribute_errors_to("the surrogate, which must be JAX code,"):
            surrogate.build_evaluators()
        return surrogate

    @property
    def reference(self) -> BoundFunction | None:
        """The reference, if the op must agree with it at each point, and not only in the mean over keys."""
        return None if self.op.unbiased_over else self.declared_reference

    @cached_property
    def declared_reference(self) -> BoundFunction | None:
        """The reference, traced if it is JAX code, and otherwise called as NumPy code."""
        if not self.op.reference:
            return None
        reference = self._bind_trusted_function(self.op.reference)
        try:
            reference.build_forward()
        except UserCodeError:
            reference = self.substitute_function(self.op.reference, is_host=True)
            with attribute_errors_to("the reference"):
                reference.build_forward()
        return reference

    def _bind_trusted_function(self, function: Callable[..., Any]) -> BoundFunction:
        """It gets replicated inputs, since plain code may reject sharded types, unless it requires those."""
        if self.placement.mesh is not None:
            replicated = self.substitute_function(function, is_host=False, shards_inputs=False)
            with suppress(UserCodeError):
                replicated.build_forward()
                return replicated
        return self.substitute_function(function, is_host=False)

    def filter_valid_points(self, points: Points) -> tuple[Points, NamedArrays]:
        """Return the points at which the op may be called, and its arguments there."""
        arguments = self.via.compute_arguments(points.parameters)
        is_valid = self._is_via_finite(arguments)
        if self.op.assume and is_valid.any():
            is_valid[is_valid] = self.is_assumed(select_rows(arguments, is_valid))
        if not is_valid.all():
            points, arguments = points[is_valid], select_rows(arguments, is_valid)
        if not count_rows(self.sample):
            self.sample = select_rows(arguments, slice(1))
        return points, arguments

    def is_assumed(self, arguments: NamedArrays) -> np.ndarray:
        """Return for each point whether `assume` is true."""
        if not (assume := self.op.assume):
            return np.ones(count_rows(arguments), bool)

        def is_point_assumed(*point: np.ndarray) -> bool:
            return bool(np.all(self.signature.binding.call_function(assume, self.signature.build_arguments(point))))

        inputs = [arguments[name] for name in self.signature.names]
        with self.placement.target_context.activate():
            return np.array(list(call_each_point(is_point_assumed, inputs, "assume")))

    def guard_program(self, program: Program, output_types: NamedTypes) -> Program:
        """Return `program` for points near the drawn ones, with NaN results outside the op's domain.

        A point is outside if `assume` is false there, or if the op raises and its inputs have no declared bounds.
        """
        is_bounded = all(leaf.description and not leaf.via for leaf in self.signature.leaves if leaf.is_floating)
        if is_bounded and not self.op.assume:
            return program

        def evaluate_valid_points(arrays: NamedArrays) -> NamedArrays:
            results = {
                name: np.full((count_rows(arrays), *aval.shape), np.nan, complex if aval.dtype.kind == "c" else float)
                for name, aval in output_types.items()
            }
            valid_rows = np.flatnonzero(self.is_assumed(arrays) & self._is_via_finite(arrays))
            pending_groups = [valid_rows] if len(valid_rows) else []
            while pending_groups:
                rows = pending_groups.pop()
                try:
                    for name, result in program(select_rows(arrays, rows)).items():
                        results[name][rows] = result
                except UserCodeError:
                    if is_bounded:
                        raise
                    if len(rows) > 1:  # Retry each point separately, so that only those that raise are NaN.
                        pending_groups += np.split(rows, len(rows))
            return frozendict(results)

        return evaluate_valid_points

    def _is_via_finite(self, arguments: NamedArrays) -> np.ndarray:
        return find_finite_rows([arguments[name] for name in self.via.mapped_names], count_rows(arguments))
