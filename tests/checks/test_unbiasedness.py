import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import declare_op, get_finding

import opcheck
from opcheck import floats, keys
from opcheck.numerics.sample_mean import SampleMoments, compute_confidence_radii

OPTIONS = {"inputs": {"x": floats(3, min=-4, max=4), "key": keys()}, "unbiased_over": "key", "points": 8}
CHECKS = ["values", "gradient"]


def round_stochastically(x, key, max_noise=1.0):
    return jnp.floor(x / 0.3 + jax.random.uniform(key, x.shape, maxval=max_noise)) * 0.3


def declare_relu(max_noise):
    rule = lambda g, x, key: (round_stochastically(g * (x > 0), key, max_noise), None)
    return declare_op(lambda x, key: jnp.maximum(x, 0), rule, **OPTIONS)


def test_unbiased_backward_passes_with_its_resolution():
    assert 1e-4 < opcheck.check(declare_relu(max_noise=1.0), checks=CHECKS).resolution < 0.05


def test_biased_backward_is_found():
    finding = get_finding(declare_relu(max_noise=0.8), checks=CHECKS)
    assert (finding.kind, finding.input) == ("BadGradient", "x")


def test_rule_of_random_forward_must_be_derivative_of_its_mean():
    forward = lambda x, key: round_stochastically(x, key)
    straight_through = declare_op(forward, lambda g, x, key: (g, None), **OPTIONS)
    assert opcheck.check(straight_through, checks=CHECKS).resolution < 0.05
    # Autodiff gives zero, which is right at each key and wrong in the mean.
    assert get_finding(forward, **OPTIONS, checks=CHECKS).kind == "BadGradient"


def test_mean_of_output_must_match_reference():
    options = {**OPTIONS, "reference": lambda x, key: x, "checks": ["values"]}
    assert opcheck.check(lambda x, key: round_stochastically(x, key), **options).status == "passed"
    assert get_finding(lambda x, key: round_stochastically(x, key, 0.8), **options).kind == "BadOutput"


def test_confidence_radius_covers_outcome_that_was_not_sampled():
    probabilities = np.array([1e-7, 1e-4, 1e-2, 0.5])
    errors = (np.random.default_rng(0).random((2, 1024, 4)) < probabilities) - probabilities
    moments = SampleMoments.from_samples(errors[0]) + SampleMoments.from_samples(errors[1])
    np.testing.assert_allclose(moments.variance, errors.reshape(-1, 4).var(0, ddof=1), atol=1e-12)
    [radii] = compute_confidence_radii([moments], moments.max_magnitude.max())
    assert (np.abs(moments.mean) < radii).all()
    assert radii.max() < 0.31


@pytest.mark.parametrize("name", ["x", "seed"])
def test_unbiased_over_must_name_a_key(name):
    with pytest.raises(opcheck.SpecError, match="unbiased_over"):
        opcheck.op(lambda x, key: x, **OPTIONS | {"unbiased_over": name})
