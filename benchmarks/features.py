"""Time each feature through the command line, pytest and Python, at several problem sizes.

usage: python benchmarks/features.py [NAME...]
"""

import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

CASES_DIRECTORY = Path(__file__).resolve().parent / "cases"
SPEC_HEADER = """
import runpy, types
import jax, jax.numpy as jnp, numpy as np, opcheck
from jax.experimental import pallas as pl
from opcheck import floats

def declare_op(forward, rule, **options):
    op = opcheck.op(forward, inputs={"x": floats("n")}, **options)
    op.grad(rule)
    return op

def declare_sine(**options):
    return declare_op(lambda x: jnp.sin(x), lambda g, x: g * jnp.cos(x), **options)

def declare_pytree_op(leaf_count):
    params = opcheck.like({f"w{i}": jnp.ones(4) for i in range(leaf_count)})
    return opcheck.op(lambda params: sum(jnp.sin(w) for w in params.values()), inputs={"params": params})

def call_kernel(function, *arrays):
    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype), interpret=True)(*arrays)

def load_case(path):
    return types.SimpleNamespace(**runpy.run_path(f"{CASES_DIRECTORY}/{path}"))

def run_rnn(x, activation=jnp.tanh):
    return jax.lax.scan(lambda state, x: (activation(state / 2 + x),) * 2, x[0], x)[1]
"""
# Each expression is the `op` of one spec.
FEATURES = {
    "host": "declare_op(lambda x: np.sin(x), lambda g, x: g * np.cos(x), host=True)",
    "pallas": """declare_op(
        lambda x: call_kernel(jnp.sin, x), lambda g, x: call_kernel(lambda g, x: g * jnp.cos(x), g, x)
    )""",
    "flash-attention": """next(op for op in load_case("kernels/flash.py").ops if op.display_name == "flash_512_ok")""",
    "scan": "opcheck.op(lambda x: run_rnn(x), inputs={'x': floats('t d')})",
    "scan-1000-steps": "opcheck.op(lambda x: run_rnn(x), inputs={'x': floats((1000, 8))})",
    "10-leaves": "declare_pytree_op(10)",
    "100-leaves": "declare_pytree_op(100)",
    "1e4-elements": "declare_sine(dims={'n': 10**4})",
    "1e5-elements": "declare_sine(dims={'n': 10**5})",
    "1e6-elements": "declare_sine(dims={'n': 10**6})",
    "1e4-points": "declare_sine(points=10**4)",
    "1e5-points": "declare_sine(points=10**5)",
    "shrinking": "declare_op(lambda x: jnp.sin(x), lambda g, x: (g * jnp.cos(x)).at[16:].set(0))",
    "bisecting": "opcheck.op(lambda x: jnp.sqrt(x * x - jnp.abs(x) ** 2 + 1e-9), inputs={'x': floats('n')}, wrt=[])",
    "audit": "opcheck.op(lambda x: run_rnn(x, sine), inputs={'x': floats('t d')})\nsine = declare_sine()",
}
API_SCRIPT = """
import contextlib, sys, opcheck, one_spec
with contextlib.suppress(opcheck.Finding):
    getattr(opcheck, sys.argv[1])(one_spec.op)
"""
CALLS_PER_TIMING = 20  # Amortizes the timer's overhead over calls of a few microseconds.


def time_python_process(working_directory, *args):
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, *args], cwd=working_directory, capture_output=True, text=True)
    assert process.returncode in (0, 1), process.stdout + process.stderr
    return time.perf_counter() - start_time


def print_feature_times(name):
    subcommand, api_function = ("audit", "audit") if name == "audit" else ("run", "check")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "one_spec.py").write_text(
            f"CASES_DIRECTORY = {str(CASES_DIRECTORY)!r}\n{SPEC_HEADER}\nop = {FEATURES[name]}"
        )
        target = "one_spec.py::op" if name == "audit" else "one_spec.py"  # The audit's spec has a second op.
        cli_args = [subcommand, target, "--no-cache", "--html", "report.html"]
        cli_seconds = time_python_process(directory, "-m", "opcheck", *cli_args)
        pytest_column = "-"  # The pytest plugin has no audit.
        if name != "audit":
            pytest_column = f"{time_python_process(directory, '-m', 'pytest', '--opcheck-no-cache'):.1f}"
        api_seconds = time_python_process(directory, "-c", API_SCRIPT, api_function)
    print(f"{name:16}{cli_seconds:8.1f}{pytest_column:>8}{api_seconds:8.1f}", flush=True)


def time_gradient_call(element_count, host):
    """Return the seconds per call of a jitted value_and_grad of a sine."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    import opcheck

    xp = np if host else jnp
    op = opcheck.op(lambda x: xp.sin(x), inputs={"x": opcheck.floats("n")}, returns=opcheck.floats("n"), host=host)
    op.grad(lambda g, x: g * xp.cos(x))
    value_and_grad = jax.jit(jax.value_and_grad(lambda x: op(x).sum()))
    x = jnp.linspace(0, 1, element_count)
    timings = timeit.repeat(lambda: jax.block_until_ready(value_and_grad(x)), number=CALLS_PER_TIMING, repeat=5)
    return min(timings) / CALLS_PER_TIMING


def main():
    print(f"{'seconds':16}{'CLI':>8}{'pytest':>8}{'Python':>8}")
    for name in sys.argv[1:] or FEATURES:
        print_feature_times(name)
    for element_count in (10, 10**6):
        host_time = f"{1e6 * time_gradient_call(element_count, host=True):.0f} µs"
        jax_time = f"{1e6 * time_gradient_call(element_count, host=False):.0f} µs"
        print(f"value_and_grad of {element_count:,} elements: host op {host_time}, in JAX {jax_time}")


if __name__ == "__main__":
    main()
