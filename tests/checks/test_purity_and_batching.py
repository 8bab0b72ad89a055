import jax
import numpy as np
import pytest
from helpers import FIXED_DIMS, declare_op, get_finding
from jax.custom_batching import custom_vmap

import opcheck
from opcheck import floats

SHARED_BUFFER = np.zeros(3, np.float32)


def double_cotangent(g, x):
    return 2 * g


@pytest.mark.parametrize(
    ("forward", "rule", "expected_kind"),
    [
        (lambda x: np.multiply(x, 2, out=x).copy(), double_cotangent, "MutatedInput"),
        (lambda x: 2 * x, lambda g, x: np.multiply(g, 2, out=g), "MutatedInput"),
        (lambda x: x[::-1], lambda g, x: g[::-1], "AliasedOutput"),
        (lambda x: np.multiply(x, 2, out=SHARED_BUFFER), double_cotangent, "AliasedOutput"),
        (lambda x: 2 * x + np.random.normal(size=3) / 100, double_cotangent, "Nondeterministic"),
        (lambda x: 2 * np.lib.stride_tricks.as_strided(x, strides=[x.itemsize]), double_cotangent, "BadOutput"),
    ],
)
def test_impure_host_op_is_detected(forward, rule, expected_kind):
    finding = get_finding(declare_op(forward, rule, host=True, dims=FIXED_DIMS))
    assert (finding.kind, finding.check) == (expected_kind, "purity")


def test_returned_cotangent_and_nondeterministic_rounding_pass():
    rng = np.random.default_rng(0)
    add_shuffled_sum = lambda x: x + rng.permutation(np.float32([0.1, 0.2, 0.3, 0.7])).cumsum()[-1]
    assert opcheck.check(declare_op(add_shuffled_sum, lambda g, x: g, host=True, dims=FIXED_DIMS)).status == "passed"


def make_multiply(faulty_pattern):
    """Return a product whose vmap rule is wrong when the batched arguments are those of `faulty_pattern`."""
    multiply = custom_vmap(lambda a, b: a * b)

    @multiply.def_vmap
    def _(axis_size, is_batched, a, b):
        factor = 2 if list(is_batched) == faulty_pattern else 1
        return a * b * factor, True

    return multiply


@pytest.mark.quick
@pytest.mark.parametrize(
    ("forward_pattern", "backward_pattern", "expected_reason"),
    [
        ([True, True], None, "all arguments"),
        ([True, False], None, "only a"),
        (None, [True, False], "only the cotangent"),
    ],
)
def test_vmap_must_match_loop(forward_pattern, backward_pattern, expected_reason):
    def declare_product(forward_pattern, backward_pattern):
        forward = lambda a, b: make_multiply(forward_pattern)(a, b)
        rule = lambda g, a, b: (make_multiply(backward_pattern)(g, b), g * a)
        return declare_op(forward, rule, {"a": floats(3), "b": floats(3)}, points=32)

    assert opcheck.check(declare_product(None, None), checks="batching").status == "passed"
    finding = get_finding(declare_product(forward_pattern, backward_pattern), checks="batching")
    assert (finding.kind, finding.reason) == ("BadBatching", expected_reason)


@pytest.mark.quick
def test_unbatchable_callback_skips_batching_check():
    negate_on_host = lambda x: jax.pure_callback(np.negative, x, x)
    result = opcheck.check(declare_op(negate_on_host, lambda g, x: -g, dims=FIXED_DIMS, points=16))
    assert "vmap" in result.skipped["batching"]
    assert "batching" not in result.checks


@pytest.mark.parametrize("is_host", [True, False])
@pytest.mark.parametrize(("first_factor", "is_faulty"), [(1.2, True), (1 + 1e-7, False)])
def test_first_backward_must_match_later_ones(is_host, first_factor, is_faulty):
    factors = iter([first_factor])

    def center_cotangent(g):  # Zero for a constant cotangent.
        return np.asarray(next(factors, 1) * (np.asarray(g) - np.mean(np.asarray(g))), g.dtype)

    rule = lambda g, x: center_cotangent(g) if is_host else jax.pure_callback(center_cotangent, g, g)
    op = declare_op(lambda x: x - x.mean(), rule, host=is_host, dims=FIXED_DIMS, points=8)
    if is_faulty:
        assert get_finding(op, checks="purity").reason == "the first call"
    else:
        assert opcheck.check(op, checks="purity").status == "passed"


@pytest.mark.parametrize(
    ("read_saved", "is_faulty"),
    [
        (lambda saved: np.multiply(saved["x"], 2, out=saved["x"]).copy(), True),
        (lambda saved: 2 * saved.pop("x"), True),
        (lambda saved: saved.setdefault("cached", 2 * saved["x"]), False),
    ],
)
def test_saved_values_must_survive_a_backward(read_saved, is_faulty):
    op = declare_op(lambda x: x * x, lambda g, x, saved: g * read_saved(saved), host=True, dims=FIXED_DIMS, points=8)
    op.fwd(lambda x: (x * x, {"x": x.copy()}))
    if is_faulty:
        finding = get_finding(op, checks="purity")
        assert (finding.kind, finding.input) == ("MutatedInput", "saved")
    else:
        assert opcheck.check(op, checks="purity").status == "passed"
