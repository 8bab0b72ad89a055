"""Validating the options of an op when it is declared."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opcheck.findings import Finding, FindingKinds
from opcheck.settings import CHECKS, MAX_POINTS, SpecError, require_number, validate_choices
from opcheck.spec.alternatives import list_description_leaves
from opcheck.spec.inputs import Array, Static
from opcheck.spec.sharding import validate_mesh

if TYPE_CHECKING:
    from opcheck.spec.op import Op

PLATFORMS = ("cpu", "gpu", "tpu")


def validate_options(op: Op) -> None:
    """Validate the options that do not depend on the inputs."""
    for option in ("wrt", "devices", "skip", "rewrites", "examples"):
        value = getattr(op, option)
        is_unset = value is None and option in ("wrt", "devices")
        if not (is_unset or isinstance(value, list | tuple)):
            raise SpecError(f"{option}= takes a list. Write {option}=[{value!r}].")

    functions = [(option, getattr(op, option)) for option in ("fn", "reference", "surrogate", "assume")]
    functions += [("each of rewrites", rewrite) for rewrite in op.rewrites]
    for option, value in functions:
        is_unset = value is None and option != "fn"
        if not (is_unset or callable(value)):
            raise SpecError(f"{option} must be a function, not {value!r}.")

    for option in ("xfail", "name", "unbiased_over"):
        value = getattr(op, option)
        if not isinstance(value, str | None):
            raise SpecError(f"{option}= takes a string, not {value!r}.")

    if op.raises is not None and not op.xfail:
        raise SpecError('raises= has no effect without xfail=. Add xfail="the reason", or remove raises=.')

    validate_choices("check", op.skip, CHECKS)
    if op.devices is not None and not op.devices:
        raise SpecError('devices= is empty. List a device, such as devices=["gpu"], or omit it to allow every device.')
    validate_choices("device", op.devices or (), PLATFORMS)
    validate_choices("mode", [op.mode], ("reverse", "forward"))
    require_number("order", op.order, int, 1, 6)
    require_number("tolerance", op.tolerance, float, 0, 1)
    require_number("points", op.points, int, 1, MAX_POINTS)
    require_number("timeout", op.timeout, float, 0.01)
    validate_mesh(op.mesh)
    if op.host and op.mesh is not None:
        raise SpecError("A host op takes NumPy arrays, which have no sharding. Remove mesh= or host=True.")
    if op.host and op.rewrites:
        raise SpecError("A host op has no graph to rewrite. Remove rewrites= or host=True.")


def validate_inputs(op: Op) -> None:
    """Validate `inputs`, `returns` and `examples`, and the names that `wrt` and `dims` refer to."""
    has_descriptions = isinstance(op.inputs, Mapping)
    is_strategy = hasattr(op.inputs, "flatmap")  # Duck typing avoids importing Hypothesis.
    if not (op.inputs is None or has_descriptions or is_strategy):
        raise SpecError('inputs= takes a dict such as {"x": floats("n")}, or a Hypothesis strategy for a tuple.')
    descriptions = op.input_descriptions
    for name, description in [*descriptions.items(), ("returns", op.returns)]:
        _validate_description(name, description)

    if any(array.sharding is not None for array in list_arrays(op.returns)):
        raise SpecError("returns= does not check a sharding. Remove sharding= from it.")

    for example in op.examples:
        if not isinstance(example, tuple):
            raise SpecError("Each example is a tuple of arguments. For one argument write examples=[(x,)].")
        op.bind_inputs(len(example))

    arrays = list_arrays(list(descriptions.values()))
    if has_descriptions:
        op.bind_inputs(len(descriptions))
        if not arrays:
            raise SpecError('An op needs at least one array input, such as inputs={"x": floats("n")}.')
    for name in op.wrt or ():
        if name in descriptions and not any(array.kind == "floats" for array in list_arrays(descriptions[name])):
            raise SpecError(f"wrt= names {name}, which has no gradient. Describe it with floats(...), or leave it out.")
    if op.unbiased_over in descriptions and not _is_key_description(descriptions[op.unbiased_over]):
        raise SpecError(f"unbiased_over= names {op.unbiased_over}, which must be described by keys().")
    _validate_dimension_names(arrays, op.dims)


def _is_key_description(description: Any) -> bool:
    return isinstance(description, Array) and description.kind == "keys"


def normalize_sizes(dimension_name: str, option: Any) -> Sequence[int]:
    """Return an entry of `dims=` as an ascending sequence of distinct sizes. A range stays a range."""
    label = f"dims[{dimension_name!r}]"
    if isinstance(option, tuple):
        raise SpecError(f"{label} is a tuple, which is ambiguous. Write a list {list(option)}, or a range.")
    sizes = option if isinstance(option, range | list) else [option]
    if not sizes:
        raise SpecError(f"{label} holds no size.")
    if isinstance(sizes, range):
        for size in (sizes[0], sizes[-1]):
            require_number(f"A size in {label}", size, int, 0)
        return sizes if sizes.step > 0 else sizes[::-1]
    for size in sizes:
        require_number(f"A size in {label}", size, int, 0)
    return sorted({int(size) for size in sizes})


def normalize_finding_kinds(raises: Any) -> FindingKinds | None:
    """Return the option `raises=` as a tuple of finding classes, or None if it is unset."""
    if raises is None:
        return None
    kinds = tuple(raises) if isinstance(raises, list | tuple) else (raises,)
    if not kinds or not all(map(_is_finding_kind, kinds)):
        raise SpecError(
            f"raises= takes a finding class such as opcheck.BadGradient, or a list of them, not {raises!r}. "
            "An exception in the op is reported as opcheck.OpError."
        )
    return kinds


def _is_finding_kind(value: Any) -> bool:
    """A user's subclass of `Finding` does not count, since no check reports it."""
    return isinstance(value, type) and issubclass(value, Finding) and value.__module__ == Finding.__module__


def list_arrays(description: Any) -> list[Array]:
    return [leaf for leaf in list_description_leaves(description) if isinstance(leaf, Array)]


def _validate_description(name: str, description: Any) -> None:
    for leaf in list_description_leaves(description):
        if not isinstance(leaf, Array | Static):
            raise SpecError(
                f"{name} is described by {leaf!r:.60}. Use floats(...), ints(...), bools(...) or keys(), "
                "like(array) for an array's shape, or static(value) for a Python value. A Hypothesis strategy "
                "stands for all the inputs at once: inputs=st.tuples(...)."
            )


def _validate_dimension_names(arrays: Sequence[Array], dims: Mapping[str, Any]) -> None:
    """Each name in `dims` must be used by a shape or by `below=`, and each `below=` must have sizes."""
    axis_names = [name for array in arrays for axis in array.shape for name in axis.dimension_names]
    below_names = [array.below for array in arrays if array.below]
    known_names = axis_names + [name for name in below_names if name in dims]
    validate_choices("dimension", [*dims, *below_names], dict.fromkeys(known_names))
