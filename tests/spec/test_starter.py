from pathlib import Path

import pytest
from helpers import run_cli, run_specs

MODULE = """
from functools import partial
import jax, jax.numpy as jnp

@jax.custom_jvp
def cube(x):
    return x**3
cube.defjvps(lambda t, _, x: 3 * t * x**2)

@partial(jax.custom_vjp, nondiff_argnums=(0,))
def pick(scale, x, rows):
    return scale * x[rows]
pick.defvjp(lambda s, x, rows: (s * x[rows], rows), lambda s, rows, g: (jnp.zeros_like(g).at[rows].add(s * g), None))
"""


def test_init_writes_a_spec_that_passes_and_never_overwrites():
    Path("lib").mkdir()
    Path("lib/kernels.py").write_text(MODULE)
    assert run_cli("init", "lib/kernels.py", "-o", "checks/first.py").returncode == 0
    assert run_specs("checks", "--points", 16).verdicts == {"cube": "passed", "pick": "passed"}

    Path("checks/first.py").write_text("mine")
    again = run_cli("init", "lib.kernels", "-o", "checks/first.py")
    assert (again.returncode, Path("checks/first.py").read_text()) == (2, "mine")


def test_init_says_when_there_is_nothing_to_check():
    assert "defines no" in run_cli("init", "json").stderr
    assert "cannot be imported" in run_cli("init", "no_such_module").stderr
    assert not list(Path().glob("*.py"))


GUARDED_MODULE = """
from typing import TYPE_CHECKING
import jax
if TYPE_CHECKING:
    from jax.typing import ArrayLike
    from jaxtyping import Array, Float

@jax.custom_jvp
def deferred(x: ArrayLike):
    return x

@jax.custom_jvp
def quoted(x: "Float[Array, 'n']"):
    return x
"""


def test_init_reads_lazy_imports_and_type_checking_annotations():
    Path("kernels.py").write_text(GUARDED_MODULE)
    Path("exports.py").write_text("lazy from kernels import deferred, quoted")
    assert run_cli("init", "exports.py").returncode == 0
    source = Path("exports_spec.py").read_text()
    assert "quoted = opcheck.op(exports.quoted)" in source
    assert "deferred = opcheck.op(exports.deferred, inputs=" in source
    assert "undefined at run time" in source


WRAPPED_RULES = """
import functools, equinox as eqx, jax, jax.numpy as jnp
from jax.experimental.hijax import HiPrim

@jax.custom_gradient
def square(x):
    return x * x, lambda g: 2 * g * x

@eqx.filter_custom_vjp
def scale(x, y):
    return x * y
scale.def_fwd(lambda perturbed, x, y: (x * y, None))
scale.def_bwd(lambda residuals, g, perturbed, x, y: g * y)

class Double(HiPrim):
    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()
    def expand(self, x): return 2 * x
    def vjp_fwd(self, is_active, x): return self(x), None
    def vjp_bwd_retval(self, residuals, g): return (2 * g,)

@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def power(x, exponent):
    return x**exponent
power.defjvp(lambda n, primals, tangents: (primals[0] ** n, n * primals[0] ** (n - 1) * tangents[0]))
"""


@pytest.mark.quick
def test_init_finds_wrapped_rules_and_describes_recorded_inputs(tmp_path):
    (tmp_path / "rules.py").write_text(WRAPPED_RULES)
    (tmp_path / "train.py").write_text("from rules import *\nfor n in (2, 3): power(jnp.array([[0.512, 2.0]]), n)")
    process = run_cli("init", "rules", "--record", "train.py --steps 5")
    assert "with square, scale, Double, power." in process.stdout, process.stderr
    spec = (tmp_path / "rules_spec.py").read_text()
    assert '"x": floats((1, 2), min=0.51, max=2), "exponent": static(2, 3)' in spec and "xfail" not in spec
    assert run_cli("run", "rules_spec.py", "--checks", "signature", "--points", "4", "--jobs", "1").returncode == 0
