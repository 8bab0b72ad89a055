"""Pointing a finding's reproducer at the user's own function, instead of the op that isolates its rule."""

from dataclasses import replace

from opcheck.auditing.flat_call import FlatCall
from opcheck.auditing.isolation import IsolatedRule
from opcheck.diagnostics.reproducer_source import format_call, format_loader
from opcheck.findings import Reproducer
from opcheck.generation.examples import parse_example
from opcheck.settings import SpecError
from opcheck.spec.op import Op


def retarget_reproducer(reproducer: Reproducer | None, isolated: IsolatedRule) -> Reproducer | None:
    """Return None unless the function is a variable of its module, and takes only the recorded arrays."""
    variant = isolated.variant
    call = variant.function  # It is another function if the rule captures tracers.
    if not (reproducer and isinstance(call, FlatCall)):
        return None
    arrays = variant.decode_arrays(isolated.recorded[0].arrays)
    args = call.build_arguments(arrays)
    try:
        op = Op(call.custom_function, examples=[args], wrt=[])
        signature, _ = parse_example(op, args)
    except SpecError:
        return None
    loader = format_loader(op, needs_spec=False)
    if not loader or loader.needs_stand_in or len(signature.leaves) != len(arrays):
        return None
    call_text = format_call(signature, loader.modules)
    return replace(reproducer, loader=loader.code, call=call_text, needs_stand_in=False) if call_text else None
