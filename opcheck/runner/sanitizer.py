"""Running an op's CUDA kernels under NVIDIA's `compute-sanitizer`, and converting its reports to a finding."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from opcheck.execution.first_call import create_sample_arrays
from opcheck.execution.named_arrays import select_rows
from opcheck.execution.placement import DevicePlacement
from opcheck.execution.traced_evaluator import TracedEvaluator
from opcheck.findings import Finding, Inconclusive, MemoryViolation, Result
from opcheck.generation.plan import Plan
from opcheck.ir.device_code import calls_external_kernel
from opcheck.runner.device_usage import iterate_required_instances

PROGRAM = "compute-sanitizer"
CHECK_NAME = "sanitizer"

# `initcheck` is omitted, since it also reports padding that no result depends on. The purity check covers that fault.
_TOOLS = {"memcheck": ["--padding", "512"], "racecheck": []}  # The padding separates adjacent allocations.
_OPTIONS = ["--report-api-errors", "no", "--show-backtrace", "device", "--print-limit", "8"]
# XLA's default allocator divides one large allocation, inside which no access is out of bounds.
_VARIABLES = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
_TIMEOUT_SECONDS = 600
_MAX_POINTS = 2  # For each signature.
_MAX_EVIDENCE_LINES = 6
_MAX_LINE_LENGTH = 300

_SIGNATURE_PREFIX = "opcheck signature: "
_COMPLETION_PREFIX = "opcheck point count: "
_REPORT = re.compile(
    r"^=+ (?:Error: )?(?P<title>Invalid __\w+__ \w+ of size \d+ bytes|Race reported between).*\n(?:=+ {2,}\S.*\n)*",
    re.MULTILINE,
)
_LOCATION = re.compile(r"\bat (?:void )?(?P<kernel>.+?)\+0x[0-9a-f]+(?: in (?P<line>\S+:\d+))?")


@dataclass(frozen=True)
class SanitizedProcess:
    """A process that loads the op and calls `run_required_signatures`."""

    command: list[str]
    standard_input: bytes


class SanitizerError(Exception):
    """The sanitizer did not run the op to completion."""


def run_required_signatures(plan: Plan, placement: DevicePlacement) -> None:
    """Call the op's kernels at each required signature. The sanitized process runs this."""
    point_count = 0
    for instance, valid in iterate_required_instances(plan, placement):
        print(f"{_SIGNATURE_PREFIX}{instance.signature}", flush=True)
        for row in range(min(len(valid), _MAX_POINTS)):
            point_count += 1
            for evaluator in instance.build_evaluators():
                if isinstance(evaluator, TracedEvaluator) and calls_external_kernel(evaluator.graph):
                    # Eagerly, each operand has its own allocation. Under `jit`, all temporaries share one.
                    point = select_rows(valid.arguments, slice(row, row + 1))
                    evaluator.eager_program(create_sample_arrays(evaluator.input_types) | point)
    print(f"{_COMPLETION_PREFIX}{point_count}", flush=True)


def apply_sanitizer(
    result: Result, finding: Finding | None, mode: str, process: SanitizedProcess | None
) -> tuple[Result, Finding | None]:
    """Add the sanitizer's outcome. `mode` is a value of `--sanitize`."""
    try:
        if mode == "off":
            raise SanitizerError("--sanitize is off")
        if not process:
            raise SanitizerError("it needs the op to be in a spec file")
        outcome = _run_tools(process)
    except SanitizerError as error:
        if mode == "on" and not finding:
            finding = Inconclusive(f"--sanitize is on, but the sanitizer did not run: {error}.", check=CHECK_NAME)
        return replace(result, skipped=result.skipped | {CHECK_NAME: str(error)}), finding
    if isinstance(outcome, Finding):  # It is the cause of any other finding, and has a source line.
        return replace(result, resolution=None, notes=[]), outcome
    return replace(result, checks=result.checks | {CHECK_NAME: outcome}), finding


def parse_violation(output: str) -> MemoryViolation | None:
    """Return the first invalid access or race in the output of a sanitized process."""
    if not (report := _REPORT.search(output)):
        return None
    location = _LOCATION.search(report[0])
    kernel_name = _simplify_function_name(location["kernel"]) if location else "(unknown)"
    source_line = location["line"] if location else None
    is_race = report["title"].startswith("Race")
    fault = "a data race in shared memory" if is_race else f"an {report['title'].lower().replace('__', '')}"
    signatures = re.findall(rf"^{_SIGNATURE_PREFIX}(.*)", output[: report.start()], re.MULTILINE)
    lines = [line.lstrip("= ")[:_MAX_LINE_LENGTH] for line in report[0].splitlines()]
    return MemoryViolation(
        f"The kernel {kernel_name} has {fault}{f', at {source_line}' if source_line else ''}.",
        check=CHECK_NAME,
        reason=kernel_name,
        inputs={"inputs": signatures[-1]} if signatures else {},
        evidence=lines[:_MAX_EVIDENCE_LINES],
        diagnosis=[] if source_line else ["For the source line, compile the kernel with nvcc -lineinfo."],
    )


def _simplify_function_name(signature: str) -> str:
    """Remove the anonymous namespace, the return type, and the template and function parameters."""
    name = re.sub(r"(<unnamed>|\(anonymous namespace\))::", "", signature)
    return re.split(r"[<(]", name)[0].split()[-1]


def _run_tools(process: SanitizedProcess) -> MemoryViolation | int:
    """Return the first violation, or else the number of points that were run."""
    if not shutil.which(PROGRAM):
        raise SanitizerError(f"{PROGRAM} is not on PATH")
    with ThreadPoolExecutor(len(_TOOLS)) as executor:
        outputs = list(executor.map(lambda tool: _run_tool(tool, process), _TOOLS))
    if violation := next(filter(None, map(parse_violation, outputs)), None):
        return violation
    for tool, output in zip(_TOOLS, outputs):
        # On a device that it does not support, the sanitizer prints an error and runs the program unchecked.
        error = re.search(r"^=+ Error: (.*)", output, re.MULTILINE)
        completion = re.search(rf"^{_COMPLETION_PREFIX}(\d+)", output, re.MULTILINE)
        if error or not completion:
            program_lines = [line for line in output.splitlines() if line.strip() and not line.startswith("===")]
            cause = [*program_lines[-1:], *(error.groups() if error else ())] or ["no output"]
            raise SanitizerError(f"{tool} failed ({'; '.join(cause)[:_MAX_LINE_LENGTH]})")
    assert completion
    return int(completion[1])


def _run_tool(tool: str, process: SanitizedProcess) -> str:
    try:
        return subprocess.run(
            [PROGRAM, "--tool", tool, *_TOOLS[tool], *_OPTIONS, *process.command],
            env=os.environ | _VARIABLES,
            input=process.standard_input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_TIMEOUT_SECONDS,
        ).stdout.decode(errors="replace")
    except subprocess.TimeoutExpired:
        raise SanitizerError(f"{tool} did not finish within {_TIMEOUT_SECONDS} s") from None
