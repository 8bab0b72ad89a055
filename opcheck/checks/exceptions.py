"""Converting an exception from the user's code to a finding, with advice where the mistake is a common one."""

import re
import traceback
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile

import jax
import numpy as np

from opcheck import wording
from opcheck.array_text import format_array
from opcheck.array_types import MalformedOutputError
from opcheck.authorship import is_library_file, is_opcheck_file
from opcheck.checks.details import MissingSum
from opcheck.checks.result import CheckResult
from opcheck.execution.evaluation import BatchEvaluation
from opcheck.execution.op_instance import OpInstance
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import BadSignature, Finding, Inconclusive, OpError
from opcheck.ir.native import ExecutionMode, select_execution_mode
from opcheck.journal import UserCodeError
from opcheck.numerics.arrays import flatten_rows
from opcheck.spec.rules import format_shape_advice

_MAX_FRAME_COUNT = 5
_MAX_MESSAGE_LINES = 6
_MAX_MESSAGE_LENGTH = 1000
# JAX's errors for a primitive that it cannot batch.
_UNSUPPORTED_MESSAGES = ("vmap_method", "atching rule for", "unbatched array reference")
_QUOTED_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)', re.MULTILINE)  # In the error of a callback.
_TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)  # What NumPy code raises when it is traced.

# JAX's own errors for a custom rule that returns the wrong types, and the two shapes that they name.
_RULE_TYPE_ERROR = re.compile(r"Custom (VJP|JVP).* must produce|must produce an output with the same", re.S)
_SHAPE_PAIR = re.compile(
    r"shape/dtype \w+\[([\d,]*)\].*?shape/dtype \w+\[([\d,]*)\]|type:? \w+\[([\d,]*)\].*?type:? \w+\[([\d,]*)\]", re.S
)
_ADVICE_BY_SUBSTRING = {
    "Reverse-mode differentiation": 'Declare a rule with @op.grad, or check forward mode alone with mode="forward".',
    "cannot be differentiated": "Declare a rule with @op.grad, or leave gradients out with wrt=[].",
    "do not support JVP": "Declare a rule with @op.grad, or leave gradients out with wrt=[].",
    "Differentiation rule for": "Declare a rule with @op.grad, or name the inputs that have a gradient with wrt=[...].",
    "'tuple'": "If this is @op.jvp, its first argument is a tuple, with one tangent for each input.",
    "must have integer or boolean type": 'Describe an index with ints(..., below="n").',
    "read-only": "A callback is given read-only arrays. Copy an input before changing it.",
    "are immutable": "If this is NumPy code, declare the op with host=True. In JAX, write x = x.at[i].set(v).",
    "positional argument": "@op.grad takes (g, *inputs), @op.jvp (tangents, *inputs), and @op.fwd (*inputs).",
}
_TRACER_ADVICE = (
    "The code needs concrete values, and JAX traces it with abstract ones. If it is NumPy code or calls a program, "
    "declare the op with host=True. If it branches on a Python value, declare that input with static(...)."
)


def is_unsupported(error: BaseException) -> bool:
    """Whether `error` says that a transform has no rule for a primitive, which is a limit and not a fault."""
    return isinstance(error, NotImplementedError) or any(text in str(error) for text in _UNSUPPORTED_MESSAGES)


def format_user_frames(error: BaseException) -> list[str]:
    """Format the innermost frames of the user's own code, or the innermost frame if there are none."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_opcheck_file(frame.filename)]
    quoted_frames = _QUOTED_FRAME.findall(str(error).rpartition("callback.py")[2])
    callback_frames = [traceback.FrameSummary(file, int(line), name) for file, line, name in quoted_frames]
    user_frames = [frame for frame in frames + callback_frames if not is_library_file(frame.filename)] or frames[-1:]
    return [
        f"at {wording.format_source_location(frame.filename, frame.lineno or 0)}, in {frame.name}: {frame.line}"
        for frame in user_frames[-_MAX_FRAME_COUNT:]
    ]


def convert_exception_to_result(evaluation: BatchEvaluation, raised: UserCodeError) -> CheckResult:
    if raised.stage == "compile" and _has_simulated_kernel(evaluation.instance):
        message = "This device cannot run a kernel of the op, and JAX cannot simulate it. Check it on its own hardware."
        return CheckResult.fail(evaluation, None, Inconclusive(message, evidence=[_summarize_error(raised.error)]))
    finding = convert_exception_to_finding(raised)
    if raised.point is None or isinstance(finding, BadSignature):
        is_summable = isinstance(raised.error, MalformedOutputError) and raised.error.is_summable
        return CheckResult.fail(evaluation, None, finding, MissingSum() if is_summable else None)
    point = dict(zip(evaluation.signature.names, raised.point))
    row = _find_row(evaluation, point)
    if row is None:  # The op raised at a perturbed point, which is not in the batch.
        finding = replace(finding, inputs={name: format_array(array) for name, array in point.items()})
    return CheckResult.fail(evaluation, row, finding)


def convert_exception_to_finding(raised: UserCodeError) -> Finding:
    error = raised.error
    component = raised.component[0].upper() + raised.component[1:]
    if isinstance(error, MalformedOutputError):
        return BadSignature(str(error).replace("The op", component), input=error.input, stage=raised.stage)
    if _RULE_TYPE_ERROR.search(str(error)):
        message = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
        return BadSignature(message, stage=raised.stage, diagnosis=_list_shape_advice(str(error)))
    return OpError(
        f"{component} raised, at the stage {raised.stage}. {_summarize_error(error)}",
        reason=type(error).__name__,
        stage=raised.stage,
        evidence=format_user_frames(error),
        diagnosis=_list_advice(raised),
    )


def _has_simulated_kernel(instance: OpInstance) -> bool:
    with suppress(UserCodeError), instance.placement.target_context.activate():
        graphs = [item.graph for item in instance.build_evaluators() if isinstance(item, TracedEvaluator)]
        return any(select_execution_mode(eqn) is ExecutionMode.SIMULATED for graph in graphs for eqn in graph.kernels)
    return False


def _find_row(evaluation: BatchEvaluation, point: dict[str, np.ndarray]) -> int | None:
    is_equal = np.ones(len(evaluation.batch), bool)
    for name, arguments in evaluation.batch.arguments.items():
        if name not in point or arguments.shape[1:] != point[name].shape:
            return None
        is_equal &= (flatten_rows(arguments) == np.ravel(point[name])).all(axis=1)
    return int(is_equal.argmax()) if is_equal.any() else None


def _summarize_error(error: BaseException) -> str:
    if isinstance(error, _TRACER_ERRORS):
        return wording.summarize_exception(error)
    lines = str(error).strip().splitlines() or [""]
    # JAX reports the error of a callback as the text of its traceback.
    if "Traceback (most recent" in str(error):
        last_frame = max((i for i, line in enumerate(lines) if line.startswith('  File "')), default=0)
        lines = list(dropwhile(lambda line: line.startswith(" "), lines[last_frame:])) or lines[-1:]
    summary = "\n".join(lines[:_MAX_MESSAGE_LINES])
    return f"{type(error).__name__}: {summary[:_MAX_MESSAGE_LENGTH]}"


def _list_advice(raised: UserCodeError) -> list[str]:
    text = str(raised.error)
    if raised.component != "the op":
        arguments = "the output and then the op's inputs" if raised.stage == "property" else "the op's inputs"
        return [f"It takes {arguments}, in the op's order."] if "positional argument" in text else []
    if isinstance(raised.error, _TRACER_ERRORS):
        return [_TRACER_ADVICE]
    return [advice for substring, advice in _ADVICE_BY_SUBSTRING.items() if substring in text][:1]


def _list_shape_advice(text: str) -> list[str]:
    match = _SHAPE_PAIR.search(text)
    if not match or "bwd" not in text:
        return []
    shape_texts = [group for group in match.groups() if group is not None]
    actual, expected = (tuple(map(int, re.findall(r"\d+", shape_text))) for shape_text in shape_texts)
    return [format_shape_advice(actual, expected)] if actual != expected else []
