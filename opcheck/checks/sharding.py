"""An op's outputs must not depend on how its inputs are split over a mesh.

Its gradients then cannot either, since the gradient check compares them with those outputs.
"""

from collections.abc import Iterator
from contextlib import suppress

from opcheck.checks.comparator import Comparator
from opcheck.checks.result import CheckResult
from opcheck.execution.bound_function import BoundFunction
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.meshes import place_on_mesh, shrink_to_one_device
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import BadOutput
from opcheck.ir.compat_sharding import SHARD_MAP
from opcheck.journal import UserCodeError

# With these, a result may depend on the number of devices by design, as a ring shift or a mask for each shard does.
_DEVICE_ORDER_PRIMITIVES = {"axis_index", "ppermute", "all_to_all", "ragged_all_to_all", "random_bits"}


def check_batch(evaluation: BatchEvaluation) -> CheckResult:
    instance = evaluation.instance
    if instance.placement.mesh is None or not evaluation.batch.is_thorough:
        return CheckResult.skip()
    if not (baseline := instance.get_cached(__name__, lambda: _find_baseline(instance))):
        return CheckResult.skip("it has no unsharded form to compare with")
    label, unsharded = baseline
    comparator = Comparator(evaluation)
    topic = f"The results on the mesh and {label}"
    mismatch = comparator.compare_functions(instance, unsharded, topic, with_gradients=False)
    if not mismatch:
        return CheckResult(notes=comparator.notes)
    finding = BadOutput(
        f"On the mesh {dict(instance.placement.mesh.shape)}, {mismatch.description} differs from its value {label}.",
        reason="sharding",
        evidence=mismatch.format_evidence("sharded", "unsharded"),
        diagnosis=[
            "Look for a missing or doubled psum, or a reduction that covers one shard only. "
            'If the result is meant to depend on the mesh, declare a reference= or skip=["devices"].'
        ],
    )
    return CheckResult.fail(evaluation, mismatch.row, finding)


def _find_baseline(instance: OpInstance) -> tuple[str, BoundFunction] | None:
    for label, candidate in _generate_candidates(instance):
        with suppress(UserCodeError):  # An op may require its own mesh, or its own input types.
            candidate.build_forward()
            if candidate.output_shapes == instance.output_shapes:
                return label, candidate
    return None


def _generate_candidates(instance: OpInstance) -> Iterator[tuple[str, BoundFunction]]:
    op, mesh = instance.op, instance.placement.mesh
    assert isinstance(instance.forward, TracedEvaluator)
    if mesh.size == 1:
        return
    primitives = instance.forward.graph.primitives
    has_shard_map = SHARD_MAP in primitives
    # A reference defines the values on the declared mesh, whatever they are on another.
    if not has_shard_map or not (op.reference or primitives & _DEVICE_ORDER_PRIMITIVES):
        placement = place_on_mesh(instance.placement, shrink_to_one_device(mesh))
        yield "on one device", instance.substitute_function(op, placement=placement)
    # A `shard_map` may infer its `in_specs` from Explicit axes, so other input types would give another function.
    has_sharded_input = any(leaf.sharding for leaf in instance.signature.leaves)
    if has_sharded_input and not (has_shard_map and mesh.explicit_axes):
        yield "with replicated inputs", instance.substitute_function(op, shards_inputs=False)
