"""The Python API, which checks an op in the caller's process."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import jax

from opcheck.array_types import is_array
from opcheck.auditing.recorder import pause_recording
from opcheck.findings import Result
from opcheck.settings import Settings, SpecError, validate_choices
from opcheck.spec.op import OPTION_NAMES, Op, capture_declarations
from opcheck.verdict import audit_op, check_op

_WORKER_SETTINGS = ("jobs", "memory", "cache")  # These configure worker processes, which this API does not start.
_RUN_OPTIONS = [field.name for field in fields(Settings) if field.name not in (*_WORKER_SETTINGS, *OPTION_NAMES)]


def check(fn: Op | Callable[..., Any], /, *example_args: Any, **options: Any) -> Result:
    """Check an op, or a function at example arguments. Returns the result, or raises the finding.

    `options` are those of `opcheck.op`, and `seed`, `checks`, `device` and `strict`.
    """
    __tracebackhide__ = True
    with isolate_checks():
        op, settings = _build_op_and_settings(fn, example_args, options)
        result = check_op(op, settings)
    _raise_if_failed(result)
    return result


def audit(fn: Op | Callable[..., Any], /, *args: Any, ignore: Sequence[str] = (), **options: Any) -> Result:
    """Check each custom rule inside `fn(*args)` on the values that reach it, except those named in `ignore`."""
    __tracebackhide__ = True
    if isinstance(ignore, str) or not all(isinstance(name, str) for name in ignore):
        raise SpecError(f'ignore= takes a list of names, such as ["relu"], not {ignore!r}.')
    if any(map(is_array, jax.tree.leaves(fn))):
        # A module may mutate its own state, which is allowed under tracing only if the module is an argument.
        # The lambda's parameter names appear in reports as the names of the inputs.
        fn, args = lambda model, *args: model(*args), (fn, *args)
    if not isinstance(fn, Op):
        fn = _keep_array_outputs(fn)
    with isolate_checks():
        op, settings = _build_op_and_settings(fn, args, options)
        result = audit_op(op, settings, ignore=ignore)
    _raise_if_failed(result)
    return result


@contextmanager
def isolate_checks() -> Iterator[None]:
    """Temporary ops do not belong to a spec that calls this API, nor their calls to a program that is recorded."""
    with capture_declarations(), pause_recording():
        yield


def _keep_array_outputs(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `fn` to return only the array leaves of its output, since a model may return other objects too."""

    @functools.wraps(fn, updated=())
    def model(*args: Any, **kwargs: Any) -> Any:
        return [leaf for leaf in jax.tree.leaves(fn(*args, **kwargs)) if is_array(leaf)]

    return model


def _build_op_and_settings(
    fn: Op | Callable[..., Any], example_args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Op, Settings]:
    validate_choices("option", options, [*OPTION_NAMES, *_RUN_OPTIONS])
    run_options = {name: value for name, value in options.items() if name in _RUN_OPTIONS}
    op_options = {name: value for name, value in options.items() if name not in _RUN_OPTIONS}
    settings = Settings(**run_options, cache=False)
    if example_args:
        op_options["examples"] = [example_args, *op_options.get("examples", ())]
    op = _override_options(fn, op_options) if isinstance(fn, Op) else Op(fn, **op_options)
    return op, settings


def _override_options(original: Op, overrides: dict[str, Any]) -> Op:
    """Build a new op, so that `overrides` are validated and `original` is not modified."""
    options = {name: getattr(original, name) for name in OPTION_NAMES} | overrides
    op = Op(original.fn, **options)
    op.rules = original.rules
    op.impls = original.impls
    op.properties = original.properties
    op.source = original.source
    op.reads_annotations |= original.reads_annotations and op.inputs is original.inputs
    op.module_name = original.module_name
    return op


def _raise_if_failed(result: Result) -> None:
    __tracebackhide__ = True
    if not result.ok:
        raise result.findings[0]
