"""Shapes in jaxtyping's syntax: parsing them, substituting sizes, and inferring sizes from concrete shapes."""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from opcheck.settings import SpecError

type Sizes = Mapping[str, Any]  # The size of each dimension, or the tuple of sizes for a variadic one.
type Shape = tuple[Axis, ...]

ANONYMOUS_AXIS = "_"
MAX_SHAPE_LENGTH = 200  # In characters. Bounds the depth of an expression and the magnitude of its result.
_AXIS_PATTERN = re.compile(r"(?:\w+=)?(?P<modifiers>[#*]{0,2})(?P<expression>.*)")
_OPERAND_PATTERN = re.compile(r"[^-+*/%(),]++(?!\()")  # The text between operators, unless it is called.
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = {"min": min, "max": max}


@dataclass(frozen=True)
class Axis:
    """One token of a shape."""

    expression: str  # A name, arithmetic on names and integers, or `_` for any size.
    is_variadic: bool = False  # `*batch`: any number of axes.
    is_broadcastable: bool = False  # `#n`: either n or 1.

    @property
    def dimension_names(self) -> list[str]:
        operands = _OPERAND_PATTERN.findall(self.expression)
        return [operand for operand in operands if operand.isidentifier() and operand != ANONYMOUS_AXIS]

    def compute_size(self, sizes: Sizes) -> Any:
        if self.expression in sizes:
            return sizes[self.expression]
        return _evaluate_expression(_parse_expression(self.expression), sizes.__getitem__)

    def __str__(self) -> str:
        variadic_prefix = "*" if self.is_variadic else ""
        broadcast_prefix = "#" if self.is_broadcastable else ""
        return variadic_prefix + broadcast_prefix + self.expression


def parse_shape(shape: object) -> Shape:
    """Parse an int, a sequence of ints, or a string such as `"*batch n 2*h"`."""
    if isinstance(shape, str):
        tokens = shape.split()
    else:
        sizes = shape if isinstance(shape, tuple | list) else [shape]
        if not all(hasattr(size, "__index__") and not isinstance(size, bool) for size in sizes):
            raise SpecError(f'A shape is an int, a tuple of ints or a string such as "b n", not {shape!r}.')
        tokens = [str(size) for size in sizes]
    if len(" ".join(tokens)) > MAX_SHAPE_LENGTH:
        raise SpecError(f"A shape may have at most {MAX_SHAPE_LENGTH} characters.")
    axes = tuple(_parse_axis(token, shape) for token in tokens)
    if sum(axis.is_variadic for axis in axes) > 1:
        raise SpecError(f"The shape {shape!r} has more than one *axis. Give all but one of them a fixed rank.")
    return axes


def _parse_axis(token: str, shape: object) -> Axis:
    match = _AXIS_PATTERN.fullmatch("*_" if token == "..." else token)
    assert match
    expression = match["expression"]
    is_variadic = "*" in match["modifiers"]
    if expression.isidentifier():
        if expression.startswith("_"):
            expression = ANONYMOUS_AXIS
    elif is_variadic or not _is_arithmetic(expression):
        raise SpecError(
            f"The shape {shape!r} has an axis {token!r} that cannot be parsed. Separate axes with spaces, and write "
            'each as a size, a name or arithmetic on those, such as "3 n 2*h n+1 #b" or "*batch n".'
        )
    return Axis(expression, is_variadic, is_broadcastable="#" in match["modifiers"])


def _is_arithmetic(expression: str) -> bool:
    try:
        _evaluate_expression(_parse_expression(expression), lambda name: 1, is_dry_run=True)
    except SyntaxError, ValueError:
        return False
    return True


def _parse_expression(expression: str) -> ast.expr:
    """Each name becomes a string constant, since Python's parser rejects `in` and normalizes `µ` to `μ`."""
    if "'" in expression or '"' in expression:
        raise ValueError("A string is not allowed in a shape.")
    source = _OPERAND_PATTERN.sub(lambda match: repr(match[0]) if match[0].isidentifier() else match[0], expression)
    with warnings.catch_warnings(action="error"):  # Turns the SyntaxWarning for text such as "1if" into a SyntaxError.
        return ast.parse(source, mode="eval").body


def _evaluate_expression(node: ast.expr, get_size: Callable[[str], int], is_dry_run: bool = False) -> int:
    """Evaluate integer arithmetic. A dry run only validates the syntax, so it cannot divide by zero."""
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.Constant(value=str(name)):
            return get_size(name)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            left = _evaluate_expression(node.left, get_size, is_dry_run)
            right = _evaluate_expression(node.right, get_size, is_dry_run)
            return 1 if is_dry_run else _OPERATORS[type(node.op)](left, right)
        case ast.Call(func=ast.Name(id=name), args=[_, *_], keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_evaluate_expression(argument, get_size, is_dry_run) for argument in node.args)
    raise ValueError(f"{type(node).__name__} is not allowed in a shape.")


def resolve_shape(shape: Shape, sizes: Sizes, broadcast_indices: Container[int] = ()) -> tuple[int, ...]:
    """Return the concrete shape. The axes at `broadcast_indices` get size 1."""
    concrete_shape: list[int] = []
    for index, axis in enumerate(shape):
        axis_sizes = axis.compute_size(sizes) if axis.is_variadic else [axis.compute_size(sizes)]
        concrete_shape += [1] * len(axis_sizes) if index in broadcast_indices else axis_sizes
    return tuple(concrete_shape)


def _match_axes(shape: Shape, actual: tuple[int, ...]) -> list[tuple[Axis, Any]] | None:
    """Pair each axis with its size in `actual`, which is a tuple for a variadic axis. None if the ranks differ."""
    start = next((index for index, axis in enumerate(shape) if axis.is_variadic), None)
    if start is None:
        return list(zip(shape, actual)) if len(shape) == len(actual) else None
    variadic_rank = len(actual) - len(shape) + 1
    if variadic_rank < 0:
        return None
    end = start + variadic_rank
    return list(zip(shape, [*actual[:start], actual[start:end], *actual[end:]]))


def infer_sizes(shape_pairs: Iterable[tuple[Shape, tuple[int, ...]]]) -> dict[str, Any]:
    """Infer the size of each dimension from pairs of a declared and an actual shape."""
    matches = [match for shape, actual in shape_pairs for match in _match_axes(shape, actual) or []]
    # The first match of a name decides, and an axis that may be broadcast is the least reliable.
    matches.sort(key=lambda match: (match[0].is_broadcastable, match[1] == 1))
    sizes: dict[str, Any] = {}
    for axis, actual_size in matches:
        if axis.dimension_names == [axis.expression]:
            sizes.setdefault(axis.expression, actual_size)
    for axis, actual_size in matches:
        unknown_names = set(axis.dimension_names) - set(sizes)
        if len(unknown_names) == 1:
            sizes |= _solve_for_dimension(unknown_names.pop(), axis, actual_size, sizes)
    return sizes


def _solve_for_dimension(name: str, axis: Axis, actual_size: int, sizes: Sizes) -> dict[str, int]:
    """Search for the size of a dimension that occurs only in arithmetic, as h does in "2*h". Empty if none fits."""
    search_limit = 2 * actual_size + 9  # Covers expressions that shrink a dimension, such as "n//2" and "n-8".
    for size in range(1, search_limit):
        if axis.compute_size({**sizes, name: size}) == actual_size:
            return {name: size}
    return {}


def is_matching_shape(shape: Shape, actual: tuple[int, ...], sizes: Sizes) -> bool:
    """Whether `actual` is an instance of `shape`. A dimension that is not in `sizes` may take any one size."""
    matches = _match_axes(shape, actual)
    known_sizes = {**infer_sizes([(shape, actual)]), **sizes}

    def is_matching_size(axis: Axis, actual_size: Any) -> bool:
        if axis.expression == ANONYMOUS_AXIS or not set(axis.dimension_names) <= set(known_sizes):
            return True
        is_broadcast = axis.is_broadcastable and (axis.is_variadic or actual_size == 1)
        return axis.compute_size(known_sizes) == actual_size or is_broadcast

    return matches is not None and all(is_matching_size(axis, actual_size) for axis, actual_size in matches)
