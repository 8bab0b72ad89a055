"""Intercepting each call of a custom rule, and adding a marker that records its arguments when the program runs."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import numpy as np

from opcheck import wording
from opcheck.auditing.closures import scan_captured_values
from opcheck.auditing.custom_rule import (
    CustomRule,
    find_calling_frame,
    find_stateful_wrapper_call,
    identify_rule,
    is_called_by_own_rule,
)
from opcheck.auditing.flat_call import FlatCall, convert_closure, encode_array, get_decoder
from opcheck.auditing.samples import SampleStore
from opcheck.auditing.sharded_call import get_manual_sharding
from opcheck.auditing.sites import CallSite, RuleUsage, Variant
from opcheck.authorship import is_library_file
from opcheck.ir import compat_interception, compat_marker
from opcheck.ir.graph import disable_trace_cache
from opcheck.spec.calling import Call, call_interceptor

_MAX_VARIANTS = 256  # For one rule. A closure over a value that changes at each step makes a new one each time.
_MAX_CALL_SITES = 32  # For one variant. Any further lines share the samples of the last.
_MAX_RECORDED_BYTES = 2**29  # Beyond this, a new call site keeps a single sample, and beyond twice this, none.

_active_recorders: list[RuleRecorder] = []  # Only the last one records.
_is_paused = ContextVar("is_paused", default=False)
_nested_rule_stack: ContextVar[tuple[set[CustomRule], ...]] = ContextVar("nested_rule_stack", default=())


class RuleRecorder:
    """Finds every custom rule that is called, and records the arguments of those that `should_record` selects."""

    def __init__(self, should_record: Callable[[CustomRule, RuleUsage], bool]) -> None:
        self.usages: dict[CustomRule, RuleUsage] = defaultdict(RuleUsage)  # Each rule follows those nested in it.
        self.origin = ""  # The test that is running.
        self._should_record = should_record
        self._reserved_bytes = 0

    @contextmanager
    def intercept_calls(self) -> Iterator[None]:
        _active_recorders.append(self)
        token = call_interceptor.set(lambda call: partial(self._handle_op_call, call))
        try:
            with compat_interception.intercept_rule_calls(self._handle_rule_call), _set_variable(_is_paused, False):
                yield
        finally:
            call_interceptor.reset(token)
            _active_recorders.remove(self)

    @property
    def _is_recording(self) -> bool:
        return _active_recorders[-1:] == [self] and not _is_paused.get()

    def _get_origin(self) -> str | None:
        return self.origin if self._is_recording else None

    def _handle_rule_call(
        self, custom_function: Any, call_original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        __tracebackhide__ = True
        if not self._is_recording or not (rule := identify_rule(custom_function)):
            return call_original(custom_function, *args, **kwargs)
        with self._track_nested_rules(rule):
            output = call_original(custom_function, *args, **kwargs)
        if not is_called_by_own_rule(custom_function):
            self._try_recording(rule, lambda: self._record_rule_call(rule, custom_function, args, kwargs))
        return output

    def _handle_op_call(self, call: Call, *arrays: Any) -> Any:
        function = call.build_differentiable_function()
        if not self._is_recording:
            return function(*arrays)
        rule = CustomRule(call.op.display_name, *call.op.source)
        # The rules inside an op with a surrogate are not meant to be true derivatives.
        with self._track_nested_rules(rule), _set_variable(_is_paused, bool(call.op.surrogate)):
            output = function(*arrays)
        static_inputs = call.unflatten_inputs([None] * len(arrays))
        configuration = id(call.op), scan_captured_values(static_inputs)[0]
        self._try_recording(rule, lambda: self._record_call(rule, call, configuration, arrays, tracers=()))
        return output

    @contextmanager
    def _track_nested_rules(self, rule: CustomRule) -> Iterator[None]:
        nested_rules: set[CustomRule] = set()
        with _set_variable(_nested_rule_stack, (*_nested_rule_stack.get(), nested_rules)):
            yield
        self.usages[rule].nested_rules |= nested_rules - {rule}
        for enclosing_rules in _nested_rule_stack.get():
            enclosing_rules.add(rule)

    def _try_recording(self, rule: CustomRule, record_call: Callable[[], None]) -> None:
        usage = self.usages[rule]
        if compat_marker.is_tracing_kernel() or not self._should_record(rule, usage):
            return
        try:
            record_call()
        except Exception as error:  # The user's program must go on. The report gives the reason.
            usage.failure_reason = wording.summarize_exception(error)

    def _record_rule_call(self, rule: CustomRule, custom_function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if compat_interception.is_custom_root(custom_function):
            raise TypeError("lax.custom_root passes each parameter several times, so its inputs are not independent")
        args = compat_interception.resolve_arguments(custom_function, args, kwargs)
        custom_function, args = find_stateful_wrapper_call() or (custom_function, args)
        call = FlatCall(custom_function, args)
        static_values = list(call.static_args.values()), call.static_leaves
        configuration, tracers = scan_captured_values((custom_function, *static_values))
        self._record_call(rule, call, (configuration, call.tree), call.select_arrays(args), tracers)

    def _record_call(
        self,
        rule: CustomRule,
        call: FlatCall | Call,
        configuration: Hashable,
        arrays: Sequence[Any],
        tracers: Sequence[Any],
    ) -> None:
        operands = [encode_array(array) for array in (*arrays, *tracers)]
        avals = [jax.typeof(operand) for operand in operands]
        if not all(type(aval) is jax.core.ShapedArray for aval in avals):
            raise TypeError("it takes a mutable array or a hijax type")
        if not arrays or any(map(jax.export.is_symbolic_dim, [*aval.shape for aval in avals])):
            return
        variants = self.usages[rule].variants
        key = configuration, tuple((aval.shape, aval.dtype, aval.weak_type) for aval in avals), jax.enable_x64.value
        if key not in variants:
            if len(variants) >= _MAX_VARIANTS:
                raise OverflowError(f"it has over {_MAX_VARIANTS} combinations of shapes and static values")
            variants[key] = _create_variant(rule, call, configuration, arrays, tracers)
        if not variants[key].failure_reason:
            compat_marker.bind_marker(self._get_call_site(variants[key], avals), operands)

    def _get_call_site(self, variant: Variant, avals: Sequence[Any]) -> CallSite:
        frame = find_calling_frame(lambda file: not is_library_file(file))
        location = frame.f_code.co_filename, frame.f_lineno
        call_sites = variant.call_sites
        if location in call_sites:
            return call_sites[location]
        if len(call_sites) >= _MAX_CALL_SITES:
            return next(reversed(call_sites.values()))
        sample_bytes = sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)
        if self._reserved_bytes + sample_bytes > 2 * _MAX_RECORDED_BYTES:
            raise MemoryError(f"the recorded values would exceed {2 * _MAX_RECORDED_BYTES // 2**20} MB")
        store = SampleStore(sample_bytes, _MAX_RECORDED_BYTES - self._reserved_bytes)
        self._reserved_bytes += store.capacity * sample_bytes
        call_sites[location] = CallSite(variant, location, [aval.dtype for aval in avals], store, self._get_origin)
        return call_sites[location]


def _create_variant(
    rule: CustomRule, call: FlatCall | Call, configuration: Hashable, arrays: Sequence[Any], tracers: Sequence[Any]
) -> Variant:
    decoders = [get_decoder(array) for array in (*arrays, *tracers)]
    mesh, sharding = jax.sharding.get_abstract_mesh(), get_manual_sharding([*arrays, *tracers])
    variant = Variant(
        rule, call, configuration, decoders, np.zeros(len(arrays), bool), jax.enable_x64.value, mesh, sharding
    )
    if isinstance(call, FlatCall):
        try:
            # Without captured tracers, the user's functions are not called again until the program has ended.
            with pause_recording():
                variant.function = convert_closure(call, arrays, tracers) if tracers else call
        except Exception as error:
            variant.failure_reason = wording.summarize_exception(error)
    return variant


@contextmanager
def pause_recording() -> Iterator[None]:
    """Record none of the calls that opcheck itself makes, and share no trace with the recorded program."""
    if not _active_recorders:
        yield
        return
    with _set_variable(_is_paused, True), _set_variable(call_interceptor, None), disable_trace_cache():
        yield


@contextmanager
def _set_variable[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


compat_interception.hide_frames(__file__)
