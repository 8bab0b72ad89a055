"""The values and configurations at which a rule is checked."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opcheck
from opcheck.auditing.ownership import ProjectSources
from opcheck.auditing.perturbation import generate_perturbed_points
from opcheck.auditing.samples import SampleStore

POINT = np.float32([0.3, -0.7, 1.1])


def make_rule(function, compute_slope):
    rule = jax.custom_jvp(function)
    rule.defjvps(lambda t, out, x: t * compute_slope(x))
    return rule


def test_store_keeps_extremes_in_any_order():
    values = np.random.default_rng(0).normal(size=(500, 2))
    kept = []
    for rows in (values, values[::-1]):
        store = SampleStore(sample_bytes=16, available_bytes=2**20)
        for row in rows:
            store.add_calls([row], 0, "")
        kept.append({tuple(sample.arrays[0]) for sample in store.samples})
    assert kept[0] == kept[1] and len(kept[0]) <= 15
    assert {values.min(), values.max()} <= set(np.ravel(list(kept[0])))


def test_perturbation_preserves_range_and_structure():
    rng = np.random.default_rng(0)
    points = [[rng.normal(size=5), rng.dirichlet(np.ones(4)), np.cov(rng.normal(size=(3, 9)))] for _ in range(3)]
    recorded = np.array([point[0] for point in points])
    for _, (x, probabilities, covariance) in generate_perturbed_points(points, [True] * 3, 20, 0, strength=1):
        assert recorded.min() <= x.min() and x.max() <= recorded.max()
        assert probabilities.sum() == pytest.approx(1) and np.linalg.eigvalsh(covariance).min() > 0


def test_fault_between_recorded_values_is_found():
    rule = make_rule(jnp.sin, lambda x: jnp.where((x > 0.5) & (x < 0.8), 0, jnp.cos(x)))
    with pytest.raises(opcheck.BadGradient, match="perturbation"):
        opcheck.audit(rule, POINT)


def test_last_of_many_configurations_is_checked():
    def model(x):
        for factor in (1, 1, 1, 1, 2):
            x = make_rule(jnp.sin, lambda x, factor=factor: factor * jnp.cos(x))(x)
        return x

    with pytest.raises(opcheck.BadGradient):
        opcheck.audit(model, POINT)


def test_captured_zero_weight_does_not_excuse_rule():
    rule = make_rule(jnp.sin, jnp.sin)
    with pytest.raises(opcheck.BadGradient):
        opcheck.audit(lambda x: x + rule(x) * np.zeros(3, "float32"), POINT)


def test_rule_for_symmetric_matrices_passes():
    log_determinant = jax.custom_jvp(lambda a: jnp.log(a[0, 0] * a[1, 1] - a[1, 0] ** 2))
    log_determinant.defjvps(lambda t, out, a: (jnp.linalg.inv(a) * t).sum())
    result = opcheck.audit(log_determinant, np.float32([[2, 0.5], [0.5, 1]]))
    assert result.status == "passed" and "stays symmetric" in result.notes[0]


def test_unverified_rule_is_not_hidden_by_a_correct_one():
    undefined = make_rule(lambda x: jnp.log(-jnp.abs(x) - 1), jnp.cos)
    with pytest.raises(opcheck.Inconclusive):
        opcheck.audit(lambda x: undefined(jax.nn.relu(x)), POINT)


@pytest.mark.quick
def test_custom_root_is_checked_as_part_of_the_model():
    def find_root(a, probe):
        return jax.lax.custom_root(lambda z: z * z - a, 1.0, lambda f, z: jnp.sqrt(a), lambda g, y: y / g(probe))

    assert opcheck.audit(lambda a: find_root(a, 1.0), 2.0).status == "passed"
    with pytest.raises(opcheck.BadGradient, match="find_root"):
        opcheck.audit(lambda a: find_root(a, 2.0), 2.0)


def test_sparse_projection_is_not_called_an_estimator():
    rule = make_rule(lambda x: jnp.maximum(x - x.mean(), 0), jnp.ones_like)
    with pytest.raises(opcheck.BadGradient) as exception_info:
        opcheck.audit(rule, np.float32([9, *np.linspace(0, 0.5, 9)]))
    assert "looks like" not in exception_info.value.message


def test_rule_with_sharding_constraint_is_checked_alone():
    rule = make_rule(lambda x: jax.lax.with_sharding_constraint(jnp.sin(x), jax.P("data")), jnp.cos)
    assert list(opcheck.audit(rule, POINT, mesh={"data": 1}).rules.values()) == ["right"]


def test_project_owns_the_package_that_pyproject_names():
    assert not ProjectSources((), Path.cwd()).is_own_file(np.__file__)
    Path("pyproject.toml").write_text('[project]\nname = "NumPy"')
    assert all(map(ProjectSources((), Path.cwd()).is_own_file, [np.__file__, __file__]))
    explicit = ProjectSources(["jax.numpy"], Path.cwd())
    assert list(map(explicit.is_own_file, [jnp.__file__, jax.__file__, __file__])) == [True, False, False]
