"""Checking each derivative up to a given order: by the screen, and by the full checks where that does not accept it."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opcheck import wording
from opcheck.array_types import is_floating
from opcheck.drop_in.programs import Arrays, EagerProgram, InterpretedProgram
from opcheck.drop_in.screen import DerivativeScreen, Tolerance, compute_jvp
from opcheck.findings import Finding, Inconclusive, OpError
from opcheck.settings import Settings, SpecError, require_number, validate_choices
lazy from opcheck.api import isolate_checks
lazy from opcheck.auditing.flat_call import choose_input_names
lazy from opcheck.auditing.isolation import build_flat_op, needs_concrete_values
lazy from opcheck.auditing.rule_checker import RULE_CHECKS
lazy from opcheck.verdict import check_op

type ToleranceOption = float | Mapping[Any, float] | None  # JAX also takes a value for each dtype.

_DERIVATIVE_NAMES = {"fwd": "JVP", "rev": "VJP", "lin": "linearization"}
_JAX_STEP = 1e-4


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: ToleranceOption = None,
    rtol: ToleranceOption = None,
    eps: float | None = None,
) -> None:
    """Check the derivatives of `f` at `args` up to `order`, and raise the finding if one is wrong.

    It takes the arguments of `jax.test_util.check_grads`. An error within `atol` or `rtol` passes.
    """
    __tracebackhide__ = True
    modes = re.findall(r"\w+", modes) if isinstance(modes, str) else list(modes)
    validate_choices("mode", modes or [None], _DERIVATIVE_NAMES)
    require_number("order", order, int, 1)
    function = _flatten_function(f, tuple(args))
    if not function.point:
        raise SpecError("args holds no floating value to differentiate. Write 1.0 for 1.")
    if finding := _GradientChecker(modes, atol, rtol, eps).find_fault(function, order, InterpretedProgram):
        raise finding


@dataclass(frozen=True)
class _Function:
    call: Callable[..., list[Any]]  # From floating arrays to floating arrays.
    point: Arrays
    input_names: list[str]
    name: str
    is_derivative: bool = False

    def differentiate(self, mode: str) -> _Function:
        """Return the derivative as a function. Its tangents or cotangents are those that JAX's checker uses."""
        count = len(self.point)

        def call_jvp(*arrays: Any) -> list[Any]:
            return jax.tree.leaves(compute_jvp(mode, self.call, arrays[:count], arrays[count:]))

        def call_vjp(*arrays: Any) -> list[Any]:
            outputs, pull_back = jax.vjp(self.call, *arrays)
            return list(pull_back(outputs))

        derivative = replace(self, name=f"the {_DERIVATIVE_NAMES[mode]} of {self.name}", is_derivative=True)
        if mode == "rev":
            return replace(derivative, call=call_vjp)
        input_names = [*self.input_names, *(f"tangent_{name}" for name in self.input_names)]
        return replace(derivative, call=call_jvp, point=self.point * 2, input_names=input_names)


@dataclass(frozen=True)
class _GradientChecker:
    modes: list[str]
    atol: ToleranceOption
    rtol: ToleranceOption
    eps: float | None

    def find_fault(self, function: _Function, order: int, program_type: type[EagerProgram]) -> Finding | None:
        finding = None
        if program_type is InterpretedProgram:
            try:
                finding = self._check_modes(function, program_type)
            except Exception:  # If the error is the function's own, the eager call raises it again.
                program_type = EagerProgram  # The derivatives of the function are no easier to interpret.
        if program_type is EagerProgram:
            finding = self._check_modes(function, program_type)
        if finding:
            prefix = f"Differentiating {function.name}: " if function.is_derivative else ""
            return finding.replace_fields(message=prefix + finding.message, example=None)
        derivatives = (function.differentiate(mode) for mode in self.modes if order > 1)
        return next(filter(None, (self.find_fault(item, order - 1, program_type) for item in derivatives)), None)

    def _check_modes(self, function: _Function, program_type: type[EagerProgram]) -> Finding | None:
        with np.errstate(all="ignore"):
            screen = DerivativeScreen(function.call, function.point, self.eps or _JAX_STEP, program_type)
            # At a NaN or infinite argument there may be no derivative, and JAX's checker accepts NaN there.
            is_finite = np.concatenate([np.isfinite(array).ravel() for array in function.point])
            if not is_finite.any() or (screen.has_only_nan_outputs and not is_finite.all()):
                return None
            return next(filter(None, (self._check_derivative(function, screen, mode) for mode in self.modes)), None)

    def _check_derivative(self, function: _Function, screen: DerivativeScreen, mode: str) -> Finding | None:
        atol, rtol = _select_tolerance("atol", self.atol, screen), _select_tolerance("rtol", self.rtol, screen)
        # The screen adds up to as much again for the elements that are small beside the others.
        if screen.accepts_derivative(mode, Tolerance(rtol / 2 if rtol else screen.default_tolerance, atol)):
            return None

        relative_atol = atol / screen.slope_magnitude if screen.slope_magnitude else 0
        finding = _run_full_checks(function, mode, tolerance=min(max(rtol, relative_atol), 1))
        if not isinstance(finding, Inconclusive | OpError):
            return finding
        # The full checks gave no verdict, so the derivative is held to the standard of JAX's checker.
        jax_tolerance = screen.jax_tolerance
        is_accepted = screen.accepts_derivative(mode, Tolerance(rtol or jax_tolerance, atol or jax_tolerance))
        return None if is_accepted else finding


def _run_full_checks(function: _Function, mode: str, tolerance: float) -> Finding | None:
    def check_in_mode(op_mode: str) -> Finding | None:
        names = choose_input_names(function.input_names)
        is_differentiated = [True] * len(names)
        op = build_flat_op(function.call, function.name, names, is_differentiated, [function.point], op_mode, tolerance)
        return next(iter(check_op(op, Settings(checks=RULE_CHECKS, cache=False)).findings), None)

    with isolate_checks():
        finding = check_in_mode("reverse" if mode == "rev" else "forward")
        return check_in_mode("eager") if needs_concrete_values(finding) else finding


def _select_tolerance(name: str, option: ToleranceOption, screen: DerivativeScreen) -> float:
    tolerance: Any = option
    if isinstance(option, Mapping):
        tolerance = {np.dtype(dtype): value for dtype, value in option.items()}.get(screen.dtype)
    if isinstance(tolerance, jax.Array | np.ndarray) and tolerance.size == 1:
        tolerance = tolerance.item()
    require_number(name, tolerance, float, 0)
    return float(tolerance or 0)


def _flatten_function(f: Callable[..., Any], args: tuple[Any, ...]) -> _Function:
    paths_and_leaves, tree = jax.tree.flatten_with_path(args)
    leaves = [leaf for _, leaf in paths_and_leaves]
    indices = [index for index, leaf in enumerate(leaves) if _is_differentiable(leaf)]

    def call_flat(*arrays: Any) -> list[Any]:
        replacements = dict(zip(indices, arrays))
        output = f(*tree.unflatten([replacements.get(index, leaf) for index, leaf in enumerate(leaves)]))
        outputs = filter(_is_differentiable, jax.tree.leaves(output))
        return [leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf) for leaf in outputs]

    parameter_names = [f"arg{position}" for position in range(len(args))]
    with suppress(TypeError, ValueError):  # The signature of some callables cannot be read.
        declared_names = inspect.getfullargspec(inspect.unwrap(f)).args[: len(args)]
        parameter_names[: len(declared_names)] = declared_names
    paths = [paths_and_leaves[index][0] for index in indices]
    input_names = [parameter_names[path[0].idx] + jax.tree_util.keystr(path[1:]) for path in paths]
    # With x64 off, JAX narrows a float64 argument.
    point = [np.asarray(leaves[index], jax.typeof(leaves[index]).dtype) for index in indices]
    return _Function(call_flat, point, input_names, wording.get_function_name(f))


def _is_differentiable(leaf: Any) -> bool:
    return isinstance(leaf, float | complex) or is_floating(leaf)
