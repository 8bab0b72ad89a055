"""Custom rules of five public libraries, unmodified.

pip install numpyro==0.23.0 ott-jax==0.6.0 jaxopt==0.8.5 optimistix==0.1.0 jaxoplanet==0.3.0
opcheck run benchmarks/public_libraries.py --points 64
"""

import jax.numpy as jnp
import optimistix
from jaxoplanet.core import kepler
from jaxoplanet.core.limb_dark import light_curve
from jaxopt import Bisection, projection
from numpyro.distributions import DoublyTruncatedPowerLaw
from numpyro.distributions.util import log1mexp
from ott.math import matrix_square_root
from ott.math import utils as ott_utils

import opcheck
from opcheck import floats

POWER_LAW_INPUTS = {
    "fraction": floats(min=0.05, max=0.95),
    "alpha": floats(min=-3, max=2, also=[-1]),
    "low": floats(min=0.5, max=1),
    "high": floats(min=2, max=5),
}


def declare_op(name, function, **inputs):
    return opcheck.op(function, name=name, inputs=inputs, order=1)


def declare_power_law(method_name):
    def call_method(fraction, alpha, low, high):
        value = fraction if method_name == "icdf" else low + fraction * (high - low)
        return getattr(DoublyTruncatedPowerLaw(alpha, low, high), method_name)(value)

    return declare_op(f"numpyro_power_law_{method_name}", call_method, **POWER_LAW_INPUTS)


def find_cube_root_by_bisection(a):
    return Bisection(lambda x, a: x**3 - a, lower=0, upper=2, check_bracket=False).run(a=a).params


def find_cube_root_by_newton(a):
    solver = optimistix.Newton(rtol=1e-6, atol=1e-6)
    return optimistix.root_find(lambda x, a: x**3 - a, solver, jnp.ones_like(a), args=a, throw=False).value


ops = [
    declare_op("numpyro_log1mexp", lambda x: log1mexp(x), x=floats(3, min=-20, max=-0.01)),
    *map(declare_power_law, ("log_prob", "cdf", "icdf")),
    declare_op("ott_norm", lambda x: ott_utils.norm(x, axis=-1), x=floats((2, 3))),
    declare_op(
        "ott_logsumexp",
        lambda x, b: ott_utils.logsumexp(x, 1, False, b, False),
        x=floats((2, 3), min=-20, max=20),
        b=floats((2, 3), min=0.1, max=2),
    ),
    declare_op(
        "ott_softmin",
        lambda x, gamma: ott_utils.softmin(x, gamma, 0),
        x=floats(4, min=-5, max=5),
        gamma=floats(min=0.1, max=2),
    ),
    declare_op("ott_lambertw", lambda z: ott_utils.lambertw(z), z=floats(2, min=0, max=50)),
    declare_op(
        "ott_sqrtm",
        lambda a: matrix_square_root.sqrtm_only(a),
        a=floats((2, 2), min=-1, max=1, via=lambda a: a @ a.T + jnp.eye(2)),
    ),
    declare_op("jaxopt_simplex", lambda x: projection.projection_simplex(x), x=floats(4, min=-5, max=5)),
    declare_op("jaxopt_bisection", find_cube_root_by_bisection, a=floats(min=0.5, max=4)),
    declare_op("optimistix_newton", find_cube_root_by_newton, a=floats(2, min=0.5, max=4)),
    declare_op(
        "jaxoplanet_kepler",
        lambda anomaly, ecc: kepler(anomaly, ecc),
        anomaly=floats(2, min=-6, max=6),
        ecc=floats(2, min=0, max=0.9),
    ),
    declare_op(
        "jaxoplanet_light_curve",
        lambda u, b, r: light_curve(u, b, r),
        u=floats(2, min=0, max=0.5),
        b=floats(min=0, max=1.5),
        r=floats(min=0.01, max=0.3),
    ),
]
