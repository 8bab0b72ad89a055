from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest
from helpers import get_finding
from jax.experimental import hijax

import opcheck

if not hasattr(hijax, "HiPrim"):
    pytest.skip("HiPrim needs JAX 0.12", allow_module_level=True)


@dataclass(frozen=True)
class Scaled:
    values: object
    scale: object


@dataclass(frozen=True)
class ScaledType(hijax.HiType):
    shape: tuple

    def lo_ty(self):
        return [hijax.ShapedArray(self.shape, jnp.dtype("float32")), hijax.ShapedArray((), jnp.dtype("float32"))]

    def lower_val(self, scaled):
        return [scaled.values, scaled.scale]

    def raise_val(self, values, scale):
        return Scaled(values, scale)

    def to_tangent_aval(self):
        return hijax.ShapedArray(self.shape, jnp.dtype("float32"))

    def str_short(self, **_):
        return "Scaled"


hijax.register_hitype(Scaled, lambda scaled: ScaledType(scaled.values.shape))


class Pack(hijax.HiPrim):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), ScaledType(aval.shape), {}
        super().__init__()

    def expand(self, x):
        return Scaled(x / 4, jnp.float32(4))

    def vjp_fwd(self, nonzero_tangents, x):
        return self(x), None

    def vjp_bwd_retval(self, _, g):
        return (g,)


class Unpack(hijax.HiPrim):
    def __init__(self, aval, slope):
        self.in_avals, self.out_aval, self.params = (aval,), aval.to_tangent_aval(), {"slope": slope}
        super().__init__()

    def expand(self, scaled):
        return scaled.values * scaled.scale

    def vjp_fwd(self, nonzero_tangents, scaled):
        return self(scaled), None

    def vjp_bwd_retval(self, _, g):
        return (self.slope * g,)


def declare_round_trip(slope):
    def compute_sine(x):
        scaled = Pack(jax.typeof(x))(x)
        return jnp.sin(Unpack(jax.typeof(scaled), slope)(scaled))

    return opcheck.op(compute_sine, inputs={"x": opcheck.floats(3)}, points=16)


def test_rules_on_hijax_type_are_checked():
    uses = opcheck.check(declare_round_trip(slope=1)).uses
    assert uses["vjp"] == uses["eager"] == "checked"
    assert "JAX cannot" in uses["jvp"]
    assert get_finding(declare_round_trip(slope=2), checks="gradient").kind == "BadGradient"
