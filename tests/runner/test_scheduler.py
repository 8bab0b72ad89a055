"""Most of these tests list the batches of a tiny op without running the checks on them."""

import itertools
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import VECTOR_INPUTS, declare_op, get_finding

import opcheck
from opcheck import SpecError, floats, ints, static
from opcheck.execution.batch import Depth
from opcheck.execution.placement import select_placement
from opcheck.generation import saved_failures
from opcheck.generation.plan import Plan
from opcheck.runner import cost, run_budget
from opcheck.runner.check_runner import run_checks, suppress_numerical_warnings
from opcheck.runner.scheduler import BatchScheduler
from opcheck.settings import Settings


def schedule_batches(op, points=None, seed=0, saved_at=None):
    scheduler = BatchScheduler(Plan(op, seed, points, saved_at), select_placement("cpu", None))
    with suppress_numerical_warnings():
        batches = [evaluation.batch for evaluation in scheduler.schedule_batches()]
    return scheduler, [batch for batch in batches if batch.depth is not Depth.TRACE_ONLY]


def find_unshrunk_finding(op):
    with suppress_numerical_warnings():
        return run_checks(op, Settings(checks="gradient"), select_placement("cpu", None)).counterexample.finding


def declare_host_op(inputs=VECTOR_INPUTS, **options):
    return opcheck.op(lambda *arguments: np.float32(0), inputs=inputs, host=True, **options)


def list_shapes(batches):
    return {batch.points.signature.leaves[0].shape for batch in batches}


def serialize_batches(batches):
    return [(batch.seed, batch.depth, [array.tobytes() for array in batch.points.parameters]) for batch in batches]


def slow_down_clock(monkeypatch):
    """Make 100 s pass between any two readings of the runner's clock."""

    class SlowTime:
        monotonic = perf_counter = itertools.count(step=100.0).__next__

    monkeypatch.setattr(cost, "time", SlowTime)
    monkeypatch.setattr(run_budget, "time", SlowTime)


def test_every_static_value_and_dtype_is_run_with_one_point():
    inputs = {"x": floats("b n", dtype=["float32", "float16"]), "mode": static(*range(40))}
    _, batches = schedule_batches(declare_host_op(inputs), points=1)
    signatures = {batch.points.signature for batch in batches}
    assert sorted(signature.slots[1].value for signature in signatures) == list(range(40))
    assert {signature.leaves[0].dtype.name for signature in signatures} == {"float32", "float16"}
    assert min(map(min, list_shapes(batches))) > 1


@pytest.mark.parametrize(
    ("shape", "sizes", "expected"),
    [
        ("n", [1, 2, 5, 7, 300], {1, 2, 5, 7, 300}),
        ("n", range(1, 16385), {1, 16383, 16384}),
        ("n", range(2, 99, 2), {2, 98}),
        ("*n", [1, 2, 3, 5, 7], {1, 2, 3, 5, 7}),
    ],
)
def test_declared_sizes_are_run_with_one_point(shape, sizes, expected):
    _, batches = schedule_batches(declare_host_op({"x": floats(shape)}, dims={"n": sizes}), points=1)
    assert {(size,) for size in expected} <= list_shapes(batches)


def test_dimensions_exceed_one_together_beside_large_inputs():
    op = declare_host_op({"x": floats("b s 512"), "w": floats("512 512")})
    assert any(b > 1 and s > 1 for b, s, _ in (source.signature.leaves[0].shape for source in Plan(op, 0, 1).sources))


@pytest.mark.parametrize("size", [1, 2**19])
def test_bounds_and_special_values_are_run_with_one_point(size):
    inputs = {"x": floats(size, min=-2, max=3, also=[-7.5, np.inf]), "i": ints(3, min=2, max=10**6, also=[-1])}
    _, batches = schedule_batches(declare_host_op(inputs), points=1)
    x, i = (np.concatenate([batch.arguments[name] for batch in batches]) for name in "xi")
    assert all((x == value).any() for value in (-7.5, np.inf))
    assert (i == -1).any()
    for array, bound in [(x, -2), (x, 3), (i, 2), (i, 10**6)]:
        assert (array == bound).all(axis=1).any()


@pytest.mark.parametrize(
    ("assume", "expected_sizes"),
    [
        (lambda x: len(x) % 8 == 0, {8, 992}),
        (lambda x: len(x) % 128 == 0, {128, 896}),
        (lambda x: 20 <= len(x) <= 77, {20, 77}),
    ],
)
def test_a_size_from_a_range_moves_to_the_nearest_accepted_size(assume, expected_sizes):
    scheduler, batches = schedule_batches(declare_host_op(dims={"n": range(1, 1000)}, assume=assume), points=1)
    assert {(size,) for size in expected_sizes} <= list_shapes(batches)
    assert not scheduler.unmet_requirements


def test_listed_sizes_are_combined_as_assume_allows():
    dims = {"m": [2, 4, 16], "n": [2, 4, 16]}
    op = declare_host_op({"x": floats("m n")}, dims=dims, assume=lambda x: x.shape[0] == x.shape[1])
    scheduler, batches = schedule_batches(op, points=1)
    assert list_shapes(batches) == {(2, 2), (4, 4), (16, 16)}
    assert not scheduler.unmet_requirements


@pytest.mark.parametrize(
    "assume", [lambda x, _: len(x) == 1, lambda x, _: len(x) % 8 == 0, lambda x, _: abs(x).max() < 50]
)
def test_assume_may_exclude_default_sizes_and_bounds(assume):
    op = declare_op(lambda x, k: k * x, lambda g, x, k: (k * g, None), VECTOR_INPUTS | {"k": static(2, 3)}, host=True)
    result = opcheck.check(op, assume=assume, points=1, checks="gradient")
    assert result.status == "passed"
    assert all(any(f"k={k} on cpu" in text for text in result.signatures) for k in (2, 3))


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"dims": {"n": [2, 5]}, "assume": lambda x: len(x) == 2}, "The size n=5"),
        ({"examples": [(np.ones(2),), (np.zeros(2),)], "assume": lambda x: x.any()}, "examples[1]"),
        ({"inputs": {"x": floats(2, also=[777])}, "assume": lambda x: x.max() < 200}, "777 of also= for x"),
        ({"inputs": {"x": floats(2), "k": static(1, 2)}, "assume": lambda x, k: k == 1}, "static value k=2"),
        ({"inputs": {"x": floats("n"), "i": ints(below="n")}, "dims": {"n": [0, 2]}}, "The size n=0"),
    ],
)
def test_a_required_point_that_cannot_be_run_is_inconclusive(options, expected_text):
    finding = get_finding(declare_host_op(**options), points=1, checks="signature")
    assert finding.kind == "Inconclusive"
    assert expected_text in finding.message


def test_a_pair_of_dimensions_beyond_the_host_limit_is_refused_for_a_host_op():
    op = declare_host_op({"x": floats("m n")}, dims={"m": [1, 2**13], "n": [1, 2**13]})
    with pytest.raises(SpecError, match=r"float32\[8192,8192\] has over 33,554,432 .* a host op is not checked"):
        schedule_batches(op)


def test_oversized_outputs_are_refused_at_a_required_signature():
    op = opcheck.op(lambda x: jnp.outer(x, x), inputs=VECTOR_INPUTS, dims={"n": range(1, 2**19)})
    with pytest.raises(SpecError, match=r"x: float32\[524287\] needs at least .* GB of cpu memory, and the limit is"):
        schedule_batches(op)


def test_oversized_outputs_are_skipped_at_an_optional_signature():
    op = opcheck.op(lambda x: jnp.zeros((len(x) // 33, 2**26)), inputs=VECTOR_INPUTS)
    scheduler, batches = schedule_batches(op, points=16)
    assert (33,) not in list_shapes(batches)
    assert any(text.startswith("x: float32[33]: it has over") for text in scheduler.skipped_signatures)


@pytest.mark.parametrize(("host", "row_count"), [(True, 8), (False, 256)])
def test_the_first_batch_is_mostly_ordinary(host, row_count):
    _, (first, *_) = schedule_batches(opcheck.op(lambda x: x, inputs={"x": floats(64)}, host=host))
    is_ordinary = abs(first.arguments["x"].std(axis=1) - 1) < 0.4
    assert len(first) == row_count
    assert is_ordinary[::2].all()
    assert is_ordinary.mean() > 0.5


def test_the_first_batch_is_mostly_ordinary_after_rejections():
    _, (first, *_) = schedule_batches(declare_host_op({"x": floats(64)}, assume=lambda x: x[0] > 0.5))
    is_ordinary = abs(first.arguments["x"].std(axis=1) - 1) < 0.4
    assert is_ordinary[[0, 1, 2, 4, 6]].all()


@pytest.mark.parametrize("seed", range(3))
def test_batches_do_not_depend_on_the_order_of_examples(seed):
    rng = np.random.default_rng(seed)
    examples = [(rng.normal(size=size).astype("float32"),) for size in [*range(1, 10), 3, 3]]
    shuffled = [examples[index] for index in rng.permutation(len(examples))]
    runs = [schedule_batches(declare_host_op(examples=order), 24, seed)[1] for order in (examples, shuffled)]
    assert serialize_batches(runs[0]) == serialize_batches(runs[1])
    assert all(batch.is_thorough for batch in runs[0][:9])


def test_the_verdict_does_not_depend_on_the_order_of_examples():
    examples = [(np.array(x, "float32"),) for x in ([1, 2, 3], [1, 2, 3, 2], [0.001, 0.002])]
    messages = set()
    for order in itertools.permutations(examples):
        rule = lambda g, x: g * x**3 * np.where(abs(x) < 0.005, 2, 1)
        op = declare_op(lambda x: x**4 / 4, rule, None, examples=order, host=True)
        messages.add(find_unshrunk_finding(op).message)
    assert len(messages) == 1


def test_examples_and_a_saved_failure_do_not_change_the_generated_batches():
    op = opcheck.op(jnp.sin, inputs=VECTOR_INPUTS, dims={"n": [2, 3]})
    _, expected = schedule_batches(op)
    path = Path("state/failures/op.npz")
    saved_failures.save_failure(path, expected[0].points)
    with_example = opcheck.op(jnp.sin, inputs=VECTOR_INPUTS, dims={"n": [2, 3]}, examples=[(np.ones(5),)])
    _, actual = schedule_batches(with_example, saved_at=path)
    assert [batch.is_replay for batch in actual[:3]] == [True, True, False]
    assert serialize_batches(actual[3:]) == serialize_batches(expected)


def test_a_slow_clock_drops_nothing_without_foreign_code(monkeypatch):
    op = opcheck.op(jnp.sin, inputs=VECTOR_INPUTS)
    _, expected = schedule_batches(op)
    slow_down_clock(monkeypatch)
    scheduler, actual = schedule_batches(op)
    assert serialize_batches(actual) == serialize_batches(expected)
    assert scheduler.budget.note is None


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_clock_drops_only_optional_points_of_foreign_code(monkeypatch, seed):
    inputs = {"x": floats("n", also=[7]), "y": floats("n"), "mode": static("a", "b", "c")}
    op = declare_host_op(inputs, dims={"n": range(1, 65)})
    _, expected = schedule_batches(op, seed=seed)
    slow_down_clock(monkeypatch)
    scheduler, actual = schedule_batches(op, seed=seed)
    assert all(batch in serialize_batches(expected) for batch in serialize_batches(actual))
    assert {(1,), (63,), (64,)} <= list_shapes(actual)
    assert {batch.points.signature.slots[2].value for batch in actual} == {"a", "b", "c"}
    assert any((batch.arguments["y"] == 100).all(axis=1).any() for batch in actual)
    assert any("took more than" in text for text in scheduler.skipped_signatures)


def test_the_verdict_does_not_depend_on_a_slow_clock(monkeypatch):
    slow_down_clock(monkeypatch)
    op = declare_op(lambda x: 2 * x, lambda g, x: 2 * g * (np.arange(len(g)) < 48), dims={"n": [16, 64]}, host=True)
    assert find_unshrunk_finding(op).kind == "BadGradient"


def test_signatures_do_not_depend_on_the_selected_checks():
    op = declare_host_op({"x": floats("m n")}, points=16)
    first, second = (opcheck.check(op, checks=checks) for checks in ("signature", "purity"))
    assert (first.signatures, first.skipped_signatures) == (second.signatures, second.skipped_signatures)
    assert len(first.signatures) == 2
    assert "points=16" in first.skipped_signatures[0]
