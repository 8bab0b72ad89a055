"""The inputs that a run did not differentiate, and notes for those that the user probably meant to have checked."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from opcheck import wording
from opcheck.array_types import is_floating
from opcheck.execution.named_arrays import NamedArrays
from opcheck.generation.signature import Constant, Leaf, Signature, list_named_leaves
from opcheck.runner.rule_usage import calls_custom_rule, has_gradient_rule
from opcheck.spec.inputs import Static
from opcheck.spec.op import Op

type Samples = Mapping[Signature, NamedArrays]  # A batch of one point for each signature that was run.


@dataclass(frozen=True)
class UncheckedGradient:
    input_names: list[str]
    note: str


def list_undifferentiated_inputs(op: Op, samples: Samples) -> list[str]:
    """Return the floating inputs that were not differentiated in at least one signature."""
    names = [
        slot.name
        for signature in samples
        for slot in signature.slots
        if _is_floating_slot(slot) and (_is_host_without_rule(op) or not _is_differentiated(slot))
    ]
    return list(dict.fromkeys(names))


def find_unchecked_gradients(op: Op, samples: Samples) -> Iterator[UncheckedGradient]:
    """Yield the inputs that have a gradient which no check saw, although the spec does not exclude them."""
    if _is_host_without_rule(op):
        yield from _find_hidden_rule(op, samples)
        return
    if names := _list_implicit_static_floats(op):
        yield UncheckedGradient(
            names,
            f"The gradient for {wording.format_name_list(names)} was not checked, since like() leaves a Python float "
            "static. Replace the float with jnp.asarray(value) to check it, or with static(value) to keep it fixed.",
        )
    if names := _list_integer_examples_with_gradient(op, samples):
        yield UncheckedGradient(
            names,
            f"The rule's gradient for {wording.format_name_list(names)} was not checked, since the example gives "
            "integers. Write 1.0 for 1 to check it, or list the other inputs in wrt=.",
        )


def _is_host_without_rule(op: Op) -> bool:
    return op.host and "grad" not in op.rules and "jvp" not in op.rules


def _is_floating_slot(slot: Leaf | Constant) -> bool:
    if isinstance(slot, Leaf):
        return slot.is_floating
    return isinstance(slot.value, float | complex) or is_floating(slot.value)


def _is_integer_slot(slot: Leaf | Constant) -> bool:
    if isinstance(slot, Leaf):
        return slot.dtype.kind in "iu" and not slot.key_impl
    return type(slot.value) is int


def _is_differentiated(slot: Leaf | Constant) -> bool:
    return isinstance(slot, Leaf) and slot.wrt and slot.low < slot.high


def _list_selected_positions(op: Op, argument_count: int) -> list[int]:
    """Return the positions of the arguments that neither `wrt=`, `nondiff_argnums` nor being keyword-only excludes."""
    binding = op.bind_inputs(argument_count)
    return [
        position
        for position, name in enumerate(binding.names[: binding.positional_count])
        if (op.wrt is None or name in op.wrt) and position not in getattr(op.fn, "nondiff_argnums", ())
    ]


def _find_hidden_rule(op: Op, samples: Samples) -> Iterator[UncheckedGradient]:
    # Static values can select another code path, but shapes rarely do.
    for signature in {signature.variant: signature for signature in samples}.values():
        names = [leaf.name for leaf in signature.leaves if _is_differentiated(leaf)]
        if names and calls_custom_rule(op, signature, samples[signature]):
            yield UncheckedGradient(
                names,
                f"The gradient for {wording.format_name_list(names)} was not checked, since host=True bypasses the "
                "op's jax.custom_vjp or jax.custom_jvp. Remove host=True, or declare the rule with @op.grad.",
            )
            return


def _list_implicit_static_floats(op: Op) -> list[str]:
    descriptions = op.input_descriptions
    if not descriptions:
        return []
    binding = op.bind_inputs(len(descriptions))
    positions = _list_selected_positions(op, len(descriptions))
    return [
        name
        for position, name, leaf in list_named_leaves(binding, [descriptions[name] for name in binding.names])
        if position in positions
        and isinstance(leaf, Static)
        and leaf.is_implicit
        and isinstance(leaf.choices[0], float | complex)
    ]


def _list_integer_examples_with_gradient(op: Op, samples: Samples) -> list[str]:
    if op.input_descriptions:  # An integer input is then declared as one.
        return []
    differentiated_names = {leaf.name for signature in samples for leaf in signature.leaves if _is_differentiated(leaf)}
    has_rule_by_name: dict[str, bool] = {}
    for signature, sample in samples.items():
        arguments = signature.tree.children()
        selected_positions = _list_selected_positions(op, len(arguments))
        slot_positions = [*[position] * argument.num_leaves for position, argument in enumerate(arguments)]
        for slot, position in zip(signature.slots, slot_positions):
            is_new = slot.name not in differentiated_names and slot.name not in has_rule_by_name
            if is_new and position in selected_positions and _is_integer_slot(slot):
                has_rule_by_name[slot.name] = has_gradient_rule(op, signature, sample, slot)
    return [name for name, has_rule in has_rule_by_name.items() if has_rule]
