"""Branch coverage, the points that are solved for, and `--explore`."""

import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op, get_finding, run_cli, run_specs, write_spec

import opcheck
from opcheck import floats
from opcheck.execution.placement import select_placement
from opcheck.generation.plan import Plan
from opcheck.runner import branch_coverage
from opcheck.runner.scheduler import BatchScheduler

SCALAR_INPUTS = {"x": floats(), "y": floats()}
EDGES = np.array([-1, 7.3, 7.301, 9], "float32")


def is_near(value, center):
    return jnp.abs(value - center) < 1e-3


def list_points(function, inputs=SCALAR_INPUTS, **options):
    """Return the arguments of every scheduled point, and the coverage, without running a check."""
    plan = Plan(opcheck.op(function, inputs=inputs, wrt=[], **options), 0, None)
    scheduler = BatchScheduler(plan, select_placement("cpu", None))
    with np.errstate(all="ignore"):
        batches = [evaluation.batch.arguments for evaluation in scheduler.schedule_batches()]
    arguments = [np.concatenate([batch[name] for batch in batches]) for name in inputs]
    return arguments, scheduler.branches.summarize_coverage()


def scan_sums(x, y):
    return jax.lax.scan(lambda total, term: (total + term, is_near(total + term, 17.3)), x, jnp.stack([y, y]))[1][1]


NARROW_PREDICATES = {
    "nested": lambda x, y: jnp.where(x < 7.5, False, x < 7.501),
    "box": lambda x, y: (x > 7.3) & (x < 7.301) & (y > 2.7) & (y < 2.701),
    "coupled": lambda x, y: is_near(x * y, 7.3) & is_near(x + y, 9.1),
    "cond": lambda x, y: jax.lax.cond(is_near(x, 7.3), lambda: is_near(y, 3.3), lambda: False),
    "scan": scan_sums,
    "equality": lambda x, y: x == 0.37,
    "tiny": lambda x, y: (x > 1e-22) & (x < 2e-22),
    "table": lambda x, y: (x > EDGES).sum() == 2,
    "searchsorted": lambda x, y: jnp.searchsorted(EDGES, x) == 2,
}


@pytest.mark.quick
@pytest.mark.parametrize("name", NARROW_PREDICATES)
def test_some_point_takes_narrow_branch(name):
    predicate = NARROW_PREDICATES[name]
    arguments, coverage = list_points(predicate)
    assert jax.jit(jax.vmap(predicate))(*arguments).any()
    assert coverage.covered_count == coverage.total_count > 0


def test_points_near_zero_do_not_cover_series_branch():
    (x,), _ = list_points(lambda x: jnp.abs(x) < 1e-4, {"x": floats()})
    assert ((np.abs(x) > 2e-5) & (np.abs(x) < 1e-4)).any()


def test_solved_points_respect_bounds_via_and_assume():
    inputs = {"x": floats(min=-3, max=2, via=jnp.exp), "y": floats(min=0, max=5)}
    (x, y), _ = list_points(lambda x, y: is_near(x + y, 9.3), inputs, assume=lambda x, y: x > y)
    assert (np.abs(x + y - 9.3) < 1e-3).any()
    assert (x > y).all() and x.max() <= np.float32(np.exp(2)) and 0 <= y.min() <= y.max() <= 5


def test_example_covers_outcome_that_bounds_exclude():
    function = lambda x, y: jnp.clip(x, -5, 700)
    _, coverage = list_points(function)
    assert (coverage.covered_count, coverage.total_count) == (3, 4)
    assert coverage.missed_locations[0].endswith(f"test_branches.py:{function.__code__.co_firstlineno}")
    assert list_points(function, examples=[(800.0, 0.0)])[1].covered_count == 4


@pytest.mark.quick
def test_op_without_own_floating_comparison_compiles_no_margins(monkeypatch):
    monkeypatch.setattr(branch_coverage, "compile_point_program", None)
    function = lambda x: jax.nn.softmax(jnp.where(jnp.arange(3.0) > 1, jax.nn.relu(x), jnp.isnan(x)))
    result = opcheck.check(function, inputs={"x": floats(3)}, checks="signature")
    assert result.branch_coverage.total_count == 0


@pytest.mark.quick
def test_coverage_names_line_in_rule_and_lists_cotangent_comparison_as_unmeasured():
    def rule(g, x):
        slope = jnp.where(x > 700, 0.0, 2.0)
        return jnp.where(g * x > 1e30, 0, g * slope)

    coverage = opcheck.check(declare_op(lambda x: 2 * x, rule, {"x": floats()}), checks="signature").branch_coverage
    line = rule.__code__.co_firstlineno
    assert [int(location.rpartition(":")[2]) for location in coverage.missed_locations] == [line + 1]
    assert [int(location.rpartition(":")[2]) for location in coverage.unmeasured_locations] == [line + 2]


def test_fault_in_narrow_branch_is_found_and_its_fix_passes():
    def declare_sine(factor):
        return declare_op(jnp.sin, lambda g, x: g * jnp.cos(x) * jnp.where(is_near(x, 7.3), factor, 1), {"x": floats()})

    assert get_finding(declare_sine(1.01), checks="gradient").kind == "BadGradient"
    assert opcheck.check(declare_sine(1.0), checks="gradient").status == "passed"


def test_explored_finding_replays_without_explore(tmp_path):
    spec = write_spec(
        tmp_path / "spec.py",
        """
        op = opcheck.op(lambda x: x * x, inputs={"x": floats()}, points=4)
        op.grad(lambda g, x: g * (2 * x + jnp.exp(-((x - 40) ** 2))))
        """,
    )
    fixed = run_specs(spec, "--checks", "gradient").ops["op"]
    assert (fixed["status"], fixed["branch_coverage"]) == ("passed", {"covered": 0, "total": 0, "missed": []})
    (finding,) = run_specs(spec, "--checks", "gradient", "--explore", 120).ops["op"]["findings"]
    assert finding["kind"] == "BadGradient" and "--explore" not in finding["replay"]
    assert "BadGradient" in run_cli(*shlex.split(finding["replay"])[1:]).stdout


def test_exploring_correct_op_adds_points_and_passes():
    options = {"inputs": {"x": floats()}, "checks": "gradient", "points": 4}
    assert opcheck.check(jnp.square, explore=1, **options).points > opcheck.check(jnp.square, **options).points
