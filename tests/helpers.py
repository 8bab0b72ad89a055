"""Shared constructors and process runners for the tests."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import opcheck

PROJECT_ROOT = Path(__file__).parent.parent
VECTOR_INPUTS = {"x": opcheck.floats("n")}
FIXED_DIMS = {"n": [3]}  # One shape, so that each program compiles once.
# Tests assert line numbers in the specs that start with this header.
SPEC_HEADER = """\
import os, time
import jax, jax.numpy as jnp, numpy as np
import opcheck
from opcheck import floats

def doubling(forward=lambda x: 2 * x, rule=lambda g, x: 2 * g, **options):
    op = opcheck.op(forward, **{"inputs": {"x": floats(2)}, "host": True, "points": 16, **options})
    op.grad(rule)
    return op
"""


def declare_op(forward, rule, inputs=VECTOR_INPUTS, **options):
    op = opcheck.op(forward, inputs=inputs, **options)
    op.grad(rule)
    return op


def get_finding(op, *args, **options):
    """Return the Finding that `opcheck.check` must raise."""
    with pytest.raises(opcheck.Finding) as exception_info:
        opcheck.check(op, *args, **options)
    return exception_info.value


def write_spec(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(SPEC_HEADER + textwrap.dedent(body), encoding="utf-8")
    return path


def run_cli(*args, **options):
    command = [sys.executable, "-m", "opcheck", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def run_specs(*args, **options):
    """Return the completed `opcheck run` process, with its JSON `report`, and its `ops` and `verdicts` by name."""
    process = run_cli("run", *args, "--json", "report.json", **options)
    process.report = json.loads(Path("report.json").read_text())
    process.ops = {result["name"]: result for result in process.report["ops"]}
    process.verdicts = {name: get_verdict(result) for name, result in process.ops.items()}
    return process


def get_verdict(result):
    return result["findings"][0]["kind"] if result["findings"] else result["status"]
