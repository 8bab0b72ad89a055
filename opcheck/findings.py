"""Findings and results: the plain data that checks produce and reports read."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from opcheck.plain_text import format_finding

type Status = Literal["passed", "failed", "inconclusive", "xfailed", "skipped"]

USE_CHECKED = "checked"  # In `Result.uses`. Any other value is the reason why a use was not checked.


@dataclass(frozen=True)
class Plot:
    """The data for the plots of a wrong derivative. None marks a value that is not finite or cannot be measured."""

    rows: list[str]  # Names of output elements.
    columns: list[str]  # Names of input elements.
    rule: list[list[float | None]]  # A window of the Jacobian, as the rule computes it.
    measured: list[list[float | None]]  # The same window, as the oracle estimates it.
    along: str  # The name of the input element that the line plot varies.
    at: float  # The value of that element at the failing point.
    positions: list[float]  # The values of that element at which the two derivatives are sampled.
    rule_slopes: list[float | None]
    measured_slopes: list[float | None]
    varies_cotangent: bool = False  # If so, `rows` and `positions` are multiples of the cotangent.


@dataclass(frozen=True)
class RegionPlot:
    """Where one array is wrong, projected onto two of its axes."""

    title: str
    rows: list[str]  # Index ranges, such as `384:512`.
    columns: list[str]
    fractions: list[list[float]]  # Of the elements in each cell that are wrong.


@dataclass(frozen=True)
class Reproducer:
    """The data from which `reporting/reproducer.py` writes a script. Reading it does not need JAX."""

    comparison: str  # Selects the test that the script runs.
    loader: str  # Python statements that define `function`.
    call: str  # A Python expression that calls `function` on the list `inputs`.
    arrays: dict[str, list[Any]]  # Lists of NumPy arrays, such as "inputs" and "cotangents".
    constants: dict[str, Any]  # Values that have literals.
    needs_stand_in: bool = False  # Whether `loader` runs a module that imports opcheck.


@dataclass(eq=False)  # Not frozen, because Python sets attributes on an exception as it propagates.
class Finding(AssertionError):
    """A defect in an op. The subclass gives its kind."""

    message: str
    check: str = ""
    reason: str | None = None  # The cause: a rule, a rewrite, a compiler pass, a property or a primitive.
    input: str | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    shrunk_from: str | None = None
    evidence: list[str] = field(default_factory=list)  # Preformatted lines: values, graphs, stacks.
    diagnosis: list[str] = field(default_factory=list)
    stage: str | None = None
    signal: str | None = None
    example: str | None = None
    replay: str | None = None
    plot: Plot | None = None
    condition: str | None = None  # What the failing points share and the passing ones lack.
    region: str | None = None  # Where the wrong elements lie.
    region_plots: list[RegionPlot] = field(default_factory=list)
    reproducer: Reproducer | None = field(default=None, repr=False)
    args: tuple[Any, ...] = field(default=(), repr=False)  # The op's arguments at the failing point.
    cotangent: Any = field(default=None, repr=False)  # It has the structure of the op's output.

    @property
    def kind(self) -> str:
        return type(self).__name__

    def replace_fields(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def __reduce__(self) -> tuple[Any, ...]:
        # An exception is pickled by its `args` by default, and they lack the fields that were passed by keyword.
        # The failing arguments are omitted, since unpickling them would import JAX and the user's modules.
        portable = replace(self, args=(), cotangent=None)
        return type(self), tuple(getattr(portable, attribute.name) for attribute in fields(self))

    def __str__(self) -> str:
        return format_finding(self)


class BadGradient(Finding):
    """A derivative is wrong."""


class BadOptimization(Finding):
    """A rewrite or an XLA pass changes a result, or a rewrite raises."""


class BadOutput(Finding):
    """Two ways to compute the value disagree."""


class BadSignature(Finding):
    """An output or a gradient has the wrong structure, shape or dtype."""


class InvalidValue(Finding):
    """NaN or infinity where the true value is finite."""


class BadBatching(Finding):
    """`vmap` differs from a loop."""


class MutatedInput(Finding):
    """The op overwrites an input."""


class AliasedOutput(Finding):
    """An output shares memory with an input, or with a later call's output."""


class StochasticOrder(Finding):
    """Tracing or rewriting twice gives different graphs."""


class Nondeterministic(Finding):
    """Two runs differ by more than rounding."""


class MemoryViolation(Finding):
    """A kernel accesses memory out of bounds, reads uninitialized memory, or has a data race."""


class BrokenProperty(Finding):
    """A declared property does not hold."""


class OpError(Finding):
    """The op raised."""


class Crash(Finding):
    """The op killed its process."""


class Timeout(Finding):
    """The op did not return."""


class Inconclusive(Finding):
    """Too little was verified to report a pass."""


type FindingKinds = tuple[type[Finding], ...]

# These do not show that the op has its known fault: a typo in the spec causes one too.
_KINDS_UNEXPECTED_BY_DEFAULT = (OpError, Crash, Timeout, Inconclusive)


def _is_expected(finding: Finding, raises: FindingKinds | None) -> bool:
    return isinstance(finding, raises) if raises else not isinstance(finding, _KINDS_UNEXPECTED_BY_DEFAULT)


def _explain_unexpected_kind(finding: Finding, raises: FindingKinds | None) -> Finding:
    if raises:
        explanation = f"xfail= expects {' or '.join(kind.__name__ for kind in raises)}, not {finding.kind}."
    else:
        explanation = f"xfail= accepts {finding.kind} only with raises=opcheck.{finding.kind}."
    return finding.replace_fields(diagnosis=[*finding.diagnosis, explanation])


@dataclass(frozen=True)
class Accuracy:
    """The typical relative error of one result at its own dtypes against float64, and that of the baseline."""

    error: float
    baseline_error: float | None


@dataclass(frozen=True)
class BranchCoverage:
    """The outcomes, two for each comparison in the forward and its rules, that the points reached."""

    covered_count: int
    total_count: int
    missed_locations: list[str]
    unmeasured_locations: list[str]  # Of comparisons that are not counted.


@dataclass(frozen=True)
class Result:
    """The status of one op, with its findings and coverage statistics."""

    name: str
    file: str = ""
    line: int = 0
    status: Status = "passed"
    device: str = ""
    seconds: float = 0.0
    points: int = 0
    shapes: int = 0
    set_aside: int = 0  # Points that were outside the domain, or could not be checked.
    resolution: float | None = None  # The smallest relative error in a gradient that would have been detected.
    accuracy: dict[str, Accuracy] = field(default_factory=dict)  # For each output and gradient.
    checks: dict[str, int] = field(default_factory=dict)  # The point count of each check that ran.
    skipped: dict[str, str] = field(default_factory=dict)  # The reason for each check that did not run.
    undifferentiated: list[str] = field(default_factory=list)
    rules: dict[str, str] = field(default_factory=dict)  # In an audit: each custom rule and its verdict.
    kernels: dict[str, str] = field(default_factory=dict)  # Each Pallas kernel, and how it was run.
    budget: str | None = None  # Set if the op was too slow for all its points.
    notes: list[str] = field(default_factory=list)
    reason: str | None = None  # Why the op was skipped, or is expected to fail.
    findings: list[Finding] = field(default_factory=list)
    compile_count: int = 0  # Compiled programs that the checks ran, before any shrinking.
    signatures: list[str] = field(default_factory=list)
    skipped_signatures: list[str] = field(default_factory=list)
    uses: dict[str, str] = field(default_factory=dict)  # The status of each way to call the op.
    branch_coverage: BranchCoverage | None = None  # None if the op has no jaxpr, or failed before it was measured.
    residual_bytes: dict[str, int | None] | None = None  # At the largest signature, for "rule" and "autodiff".

    @property
    def ok(self) -> bool:
        return self.status not in ("failed", "inconclusive")

    def apply_findings(
        self,
        findings: list[Finding],
        *,
        xfail: str | None = None,
        raises: FindingKinds | None = None,
        strict: bool = False,
    ) -> Self:
        """Return a copy with `findings` and the status that they imply. `xfail` and `raises` are the op's options."""
        if strict and self.notes and not findings:
            findings = [Finding("--strict makes a note a failure: " + " ".join(self.notes), check="strict")]
        if xfail and findings:
            if all(_is_expected(finding, raises) for finding in findings):
                return replace(self, status="xfailed", findings=findings, reason=xfail)
            findings = [
                finding if _is_expected(finding, raises) else _explain_unexpected_kind(finding, raises)
                for finding in findings
            ]
        elif xfail:
            findings = [Finding(f"It passes, but is marked xfail ({xfail}). Remove xfail=.", check="xfail")]
        if not findings:
            return self
        status: Status = "inconclusive" if isinstance(findings[0], Inconclusive) else "failed"
        return replace(self, status=status, findings=findings)


@dataclass(frozen=True)
class LoadError:
    """The reason why a spec file yielded no ops."""

    file: str
    message: str
    line: int = 0


@dataclass
class Report:
    """A whole run, filled in as results arrive."""

    seed: int
    device: str = ""
    jax: str = ""
    seconds: float = 0.0
    interrupted: bool = False
    errors: list[LoadError] = field(default_factory=list)
    ops: list[Result] = field(default_factory=list)

    def add_event(self, event: Result | LoadError) -> None:
        if isinstance(event, Result):
            self.ops.append(event)
        else:
            self.errors.append(event)
