"""An op: a function with its declared inputs, derivative rules and properties."""

import functools
import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field, fields
from types import FrameType
from typing import TYPE_CHECKING, Any, overload

from opcheck.authorship import is_opcheck_file
from opcheck.settings import SpecError, validate_choices
from opcheck.spec.annotations import describe_annotated_inputs
from opcheck.spec.binding import Binding, bind_names, bind_unnamed_arguments, get_signature
from opcheck.spec.calling import call_op
from opcheck.spec.rules import RESERVED_NAMES
from opcheck.spec.sharding import restrict_sizes
from opcheck.spec.validation import (
    PLATFORMS,
    list_arrays,
    normalize_finding_kinds,
    normalize_sizes,
    validate_inputs,
    validate_options,
)

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

type SourceLocation = tuple[str, int]  # A file and a line number.
type Declaration = tuple[Op, str]  # An op, and the file whose import created it or applied one of its decorators.

_DECORATOR_NAMES = ("grad", "fwd", "jvp", "impl", "property")

_declarations: ContextVar[list[Declaration] | None] = ContextVar("declarations", default=None)
_op_counts_by_origin: Counter[SourceLocation] = Counter()


@dataclass(eq=False, repr=False)
class Op:
    """A function with declared inputs and rules. Created by `opcheck.op`, and callable under JAX's transforms."""

    fn: Callable[..., Any]
    _: KW_ONLY
    inputs: Any = None
    examples: Sequence[tuple[Any, ...]] = ()
    dims: Mapping[str, Any] = field(default_factory=dict)
    wrt: Sequence[str] | None = None
    order: int = 2
    mode: str = "reverse"
    reference: Callable[..., Any] | None = None
    surrogate: Callable[..., Any] | None = None
    host: bool = False
    devices: Sequence[str] | None = None
    returns: Any = None
    assume: Callable[..., Any] | None = None
    tolerance: float = 0.0
    rewrites: Sequence[Callable[..., Any]] = ()
    points: int | None = None
    timeout: float | None = None
    skip: Sequence[str] = ()
    xfail: str | None = None
    raises: Any = None  # A finding class, or a list or tuple of them. It is normalized to a tuple.
    name: str | None = None
    mesh: Any = None  # A dict of axis sizes, a `jax.sharding.Mesh` or an `AbstractMesh`.
    unbiased_over: str | None = None

    def __post_init__(self) -> None:
        self.rules: dict[str, Callable[..., Any]] = {}  # By decorator name: "grad", "fwd" or "jvp".
        self.impls: dict[str, Callable[..., Any]] = {}  # By platform.
        self.properties: list[Callable[..., Any]] = []
        self.declaration_origins: list[SourceLocation] = []  # The top-level statements that declared it or added to it.
        self.origin = _get_location(_find_frame(_is_module_frame))  # The top-level statement that creates the op.
        source_frame = _find_frame(_is_user_frame)
        self.source = _get_location(source_frame)  # The call of `opcheck.op`, which may be in a factory function.
        self.module_name: str = source_frame.f_globals.get("__name__", "")  # Where a Keep line is to be pasted.
        self.identity = _allocate_identity(self.origin)
        validate_options(self)
        self.raises = normalize_finding_kinds(self.raises)
        self.__signature__ = get_signature(self.fn)
        functools.update_wrapper(self, self.fn, updated=())
        self.reads_annotations = self.inputs is None and not self.examples
        if self.reads_annotations:
            self.inputs = describe_annotated_inputs(self.fn, self.__signature__)
        validate_inputs(self)
        dims = {name: normalize_sizes(name, sizes) for name, sizes in self.dims.items()}
        self.dims = restrict_sizes(dims, list_arrays(list(self.input_descriptions.values())), self.mesh)
        _record_declaration(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_op(self, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _DECORATOR_NAMES:
            decorator = 'impl("gpu")' if name == "impl" else name
            raise SpecError(
                f"Assigning to op.{name} of {self.display_name} declares nothing, since it is a decorator. "
                f"Write op.{decorator}(function), or @op.{decorator} above the function."
            )
        super().__setattr__(name, value)

    def __copy__(self) -> Op:
        duplicate = object.__new__(Op)
        vars(duplicate).update(vars(self), identity=_allocate_identity(self.origin))
        return duplicate

    def __repr__(self) -> str:
        return f"<Op {self.display_name}>"

    def grad[F: Callable[..., Any]](self, rule: F) -> F:
        """Declare the reverse rule, which maps `(g, *inputs)` to one gradient for each positional input."""
        return self._register_rule("grad", rule)

    def fwd[F: Callable[..., Any]](self, rule: F) -> F:
        """Declare the forward that runs under differentiation, which maps `(*inputs)` to `(output, saved)`."""
        return self._register_rule("fwd", rule)

    def jvp[F: Callable[..., Any]](self, rule: F) -> F:
        """Declare the forward-mode rule, which maps `(tangents, *inputs)` to the output's tangent."""
        return self._register_rule("jvp", rule)

    def impl[F: Callable[..., Any]](self, platform: str) -> Callable[[F], F]:
        """Declare the implementation for `platform`. Its output must agree with that of `fn`."""
        if callable(platform):
            raise SpecError('impl needs a device: write @op.impl("gpu").')
        validate_choices("device", [platform], PLATFORMS)

        def register_implementation(implementation: F) -> F:
            if platform in self.impls:
                raise SpecError(
                    f'{self.display_name} has an @impl("{platform}") already. '
                    "Declare another op to check another implementation."
                )
            _validate_decorated_function("impl", implementation)
            self.impls[platform] = implementation
            _record_declaration(self)
            return implementation

        return register_implementation

    def strategy(self) -> SearchStrategy[tuple[Any, ...]]:
        """Return a Hypothesis strategy for the op's argument tuples, for use under `@given`."""
        from opcheck.generation.strategies import build_strategy  # That package imports this module.

        return build_strategy(self)

    @property
    def display_name(self) -> str:
        return self.name or getattr(self.fn, "__name__", type(self.fn).__name__)

    @property
    def input_descriptions(self) -> dict[str, Any]:
        """The descriptions by input name. Empty if the points come from examples or a strategy."""
        return dict(self.inputs) if isinstance(self.inputs, Mapping) else {}

    # This method shadows the built-in `property` for the rest of the class body.
    def property[F: Callable[..., Any]](self, predicate: F) -> F:
        """Declare a predicate of `(out, *inputs)`. At every point it must be true, or else pass its assertions."""
        _validate_decorated_function("property", predicate)
        self.properties.append(predicate)
        _record_declaration(self)
        return predicate

    def bind_inputs(self, argument_count: int) -> Binding:
        """Return how a tuple of `argument_count` inputs is passed to `fn` and to the rules."""
        if self.input_descriptions:
            binding = bind_names(self.__signature__, self.input_descriptions)
        else:
            binding = bind_unnamed_arguments(self.__signature__, argument_count)
        if argument_count != len(binding.names):
            raise SpecError(
                f"An example has {argument_count} arguments, but the inputs are: {', '.join(binding.names)}."
            )
        for name in RESERVED_NAMES:
            if name in binding.names:
                raise SpecError(f"No input may be named {name!r}, which rules use. Wrap the function to rename it.")
        validate_choices("positional input for wrt=", self.wrt or (), binding.names[: binding.positional_count])
        if self.unbiased_over is not None:
            validate_choices("input for unbiased_over=", [self.unbiased_over], binding.names)
        return binding

    def _register_rule[F: Callable[..., Any]](self, kind: str, rule: F) -> F:
        if kind in self.rules:
            raise SpecError(f"{self.display_name} has a @{kind} rule already. Declare another op to try another rule.")
        _validate_decorated_function(kind, rule)
        self.rules[kind] = rule
        _record_declaration(self)
        return rule


@contextmanager
def capture_declarations() -> Iterator[list[Declaration]]:
    """Yield a list that receives each declaration in the block. An enclosing block does not receive them."""
    declarations: list[Declaration] = []
    token = _declarations.set(declarations)
    try:
        yield declarations
    finally:
        _declarations.reset(token)


def _record_declaration(op: Op) -> None:
    file, line = _get_location(_find_frame(_is_module_frame))
    op.declaration_origins.append((file, line))
    if (declarations := _declarations.get()) is not None:
        declarations.append((op, file))


def _validate_decorated_function(decorator_name: str, function: Any) -> None:
    if not callable(function):
        raise SpecError(f"@op.{decorator_name} takes a function, not {function!r}.")


def _allocate_identity(origin: SourceLocation) -> tuple[str, int, int]:
    """Return an identifier that is unique to one op, and equal in every process that imports it."""
    _op_counts_by_origin[origin] += 1
    return *origin, _op_counts_by_origin[origin]


def _is_module_frame(frame: FrameType) -> bool:
    # Code that is run by `exec` has a file name such as "<string>", and belongs to the module that runs it.
    return frame.f_code.co_name == "<module>" and not frame.f_code.co_filename.startswith("<")


def _is_user_frame(frame: FrameType) -> bool:
    # The `__init__` that `dataclass` generates has no file, so it is recognized by name.
    return not is_opcheck_file(frame.f_code.co_filename) and frame.f_code.co_name != "__init__"


def _find_frame(predicate: Callable[[FrameType], bool]) -> FrameType:
    """Return the innermost frame that satisfies `predicate`, or else the outermost frame."""
    frame = sys._getframe()
    while frame.f_back and not predicate(frame):
        frame = frame.f_back
    return frame


def _get_location(frame: FrameType) -> SourceLocation:
    return os.path.realpath(inspect.getfile(frame)), frame.f_lineno


OPTION_NAMES = [option.name for option in fields(Op) if option.name != "fn"]


@overload
def op(fn: Callable[..., Any], /, **options: Any) -> Op: ...
@overload
def op(fn: None = None, /, **options: Any) -> Callable[[Callable[..., Any]], Op]: ...
def op(fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Declare an op, by a call or as a decorator. The options are the fields of `Op`, listed in docs/specs.md."""
    validate_choices("option", options, OPTION_NAMES)
    return functools.partial(op, **options) if fn is None else Op(fn, **options)
