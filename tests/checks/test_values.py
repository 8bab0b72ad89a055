import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FIXED_DIMS, VECTOR_INPUTS, declare_op, get_finding
from jax.experimental import pallas as pl

import opcheck

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("xp", [np, jnp])
def test_output_must_match_reference(xp):
    options = {"inputs": VECTOR_INPUTS, "dims": FIXED_DIMS, "checks": "values,gradient"}
    assert opcheck.check(lambda x: x.var(), reference=lambda x: xp.var(x), **options).status == "passed"
    assert get_finding(lambda x: x.var(), reference=lambda x: 1.0001 * xp.var(x), **options).kind == "BadOutput"


def test_fwd_rule_must_match_forward():
    op = declare_op(jnp.sin, lambda g, x: g * jnp.cos(x), dims=FIXED_DIMS)
    op.fwd(lambda x: (jnp.sin(x) + 1e-3, None))
    assert get_finding(op).reason == "the rule's forward"


def test_overflow_is_attributed_to_primitive_and_line():
    def softplus(x):
        return jnp.log1p(jnp.exp(x))

    finding = get_finding(softplus, inputs=VECTOR_INPUTS, dims=FIXED_DIMS)
    assert (finding.kind, finding.reason, finding.stage) == ("InvalidValue", "exp", "forward")
    assert finding.evidence[-1].endswith("return jnp.log1p(jnp.exp(x))")


def test_nan_from_unselected_where_branch_is_diagnosed():
    finding = get_finding(lambda x: jnp.where(x > 1, jnp.sqrt(x), 1.0), inputs=VECTOR_INPUTS, dims=FIXED_DIMS)
    assert finding.kind == "InvalidValue"
    assert "`where` trap" in finding.diagnosis[0]


def test_nan_in_rule_is_attributed_to_backward_stage():
    finding = get_finding(declare_op(lambda x: x * x, lambda g, x: 2 * g * x * x / x, dims=FIXED_DIMS))
    assert (finding.kind, finding.reason, finding.stage) == ("InvalidValue", "div", "backward")
    assert "2 * g * x * x / x" in finding.evidence[-1]


def test_uninitialized_kernel_output_is_detected():
    def kernel(x_ref, out_ref):
        out_ref[:2] = x_ref[:2]

    copy_partially = lambda x: pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)
    assert "out[2] is NaN" in get_finding(copy_partially, inputs=VECTOR_INPUTS, dims=FIXED_DIMS, wrt=[]).message


def test_precision_loss_at_declared_dtype_is_detected():
    op = declare_op(jnp.sin, lambda g, x: (g * jnp.cos(x)).astype("bfloat16").astype("float32"), dims=FIXED_DIMS)
    assert "wrong at the rule's own dtypes" in get_finding(op).message


def test_second_order_is_checked_unless_order_is_1():
    op = declare_op(jnp.sin, lambda g, x: g * jax.lax.stop_gradient(jnp.cos(x)), dims=FIXED_DIMS)
    assert get_finding(op).check == "second-order"
    assert opcheck.check(op, order=1).skipped["second-order"] == "order=1"


@pytest.mark.parametrize("style", ["returns", "asserts"])
def test_broken_property_is_reported_by_name(style):
    op = opcheck.op(lambda x: x * x, inputs=VECTOR_INPUTS, dims=FIXED_DIMS)

    @op.property
    def is_at_least_input(out, x):
        if style == "returns":
            return out >= x
        assert (out >= x).all()

    assert get_finding(op, checks="properties").reason == "is_at_least_input"


def test_reference_raising_at_perturbed_points_does_not_hide_mismatch():
    def triple_integers(x):
        assert (np.asarray(x) % 1 == 0).all()
        return 3 * x

    assert get_finding(lambda x: 2 * x, np.float32([1, 2, 3]), reference=triple_integers).kind == "BadOutput"


def test_second_order_is_skipped_if_only_cotangent_derivative_is_verified():
    assert "second-order" in opcheck.check(lambda x: x * jnp.abs(x) + x, 0.0).skipped


def test_nonfinite_reference_excludes_only_the_comparison_with_it():
    options = {"dims": FIXED_DIMS, "reference": lambda x: jnp.sqrt(x) ** 2, "points": 64, "order": 1}
    assert opcheck.check(declare_op(jnp.abs, lambda g, x: g * jnp.sign(x), **options)).status == "passed"
    assert get_finding(declare_op(jnp.abs, lambda g, x: g, **options)).kind == "BadGradient"


def test_step_that_is_lost_in_the_rounding_of_via_is_no_mismatch():
    definite = opcheck.floats("2 2", min=-2, max=2, via=lambda a: a @ a.T + jnp.eye(2))
    example = (opcheck.drawn(jnp.array([[4e-8, -2e-7], [4e-8, -2e-7]])),)  # The eigenvalues differ by 1e-13.
    options = {"inputs": {"a": definite}, "examples": [example], "checks": "second-order", "points": 16}
    assert opcheck.check(jnp.linalg.eigvalsh, **options).status == "passed"
