"""What is known about a kernel without running it: whether its accesses are valid, and whether it equals another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from opcheck.execution.promoted_program import build_promoted_function
from opcheck.ir.access_analysis import AccessProof, prove_accesses
from opcheck.ir.fingerprint import compute_fingerprints
from opcheck.ir.graph import Graph
from opcheck.ir.structure import compute_structure_key

pytestmark = pytest.mark.quick
VALID, UNINITIALIZED, UNPROVEN = AccessProof(True, True), AccessProof(is_in_bounds=True), AccessProof()


def copy_block(x_ref, out_ref, scratch_ref):
    out_ref[...] = x_ref[...]


def launch_kernel(x, body=copy_block, step_count=2, index_map=lambda i: (i,)):
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(step_count,),
        in_specs=[pl.BlockSpec((8,), index_map)],
        out_specs=pl.BlockSpec((8,), lambda i: (i,)),
        scratch_shapes=[pltpu.VMEM((8,), x.dtype)],
    )(x)


def trace_kernel(size=16, **options):
    return Graph(lambda x: [launch_kernel(x, **options)], [np.zeros(size, np.float32)])


def copy_in_loop(get_stop=lambda: 4, get_start=lambda j: 2 * j):
    def copy_pairs(x_ref, out_ref, scratch_ref):
        def copy_pair(j, _):
            out_ref[pl.ds(2 * j, 2)] = x_ref[pl.ds(get_start(j), 2)]

        lax.fori_loop(0, get_stop(), copy_pair, None)

    return copy_pairs


def accumulate_from_step(first_step):
    def accumulate(x_ref, out_ref, scratch_ref):
        @pl.when(pl.program_id(0) == first_step)
        def initialize():
            scratch_ref[...] = jnp.zeros(8)

        scratch_ref[...] += x_ref[...]
        out_ref[...] = x_ref[...]

    return accumulate


def copy_strided(second_start):
    def copy_alternate_elements(x_ref, out_ref, scratch_ref):
        for start in (0, second_start):
            out_ref.at[:][pl.ds(start, 4, 2)] = x_ref[:4]

    return copy_alternate_elements


def swap_scratch(x_ref, out_ref, scratch_ref):
    out_ref[...] = jax.ref.swap(scratch_ref, ..., x_ref[...])


def gather_element(x_ref, out_ref, scratch_ref):
    out_ref[...] = x_ref[...] + x_ref[x_ref[0].astype(int)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, VALID),
        ({"index_map": lambda i: (i // 2,)}, VALID),
        ({"body": copy_in_loop()}, VALID),
        ({"body": copy_in_loop(get_stop=lambda: 4 + 0 * pl.program_id(0))}, VALID),
        ({"body": accumulate_from_step(0)}, VALID),
        ({"body": copy_strided(1)}, VALID),
        ({"step_count": 1}, UNINITIALIZED),
        ({"size": 15}, UNINITIALIZED),
        ({"body": copy_in_loop(get_stop=lambda: 4 - pl.program_id(0))}, UNINITIALIZED),
        ({"body": accumulate_from_step(1)}, UNINITIALIZED),
        ({"body": copy_strided(0)}, UNINITIALIZED),
        ({"body": swap_scratch}, UNINITIALIZED),
        ({"step_count": 3}, UNPROVEN),
        ({"index_map": lambda i: (i - 1,)}, UNPROVEN),
        ({"body": copy_in_loop(get_start=lambda j: 2 * j + pl.program_id(0))}, UNPROVEN),
        ({"body": copy_in_loop(get_start=lambda j: 2 * j - 1)}, UNPROVEN),
        ({"body": gather_element}, UNPROVEN),
    ],
)
def test_only_valid_accesses_are_proven(options, expected):
    assert prove_accesses(*trace_kernel(**options).kernels) == expected


def scale_block(factor):
    def apply_factor(x_ref, out_ref, scratch_ref):
        out_ref[...] = factor * jax.nn.relu(x_ref[...])

    return apply_factor


@pytest.mark.parametrize(
    ("changes", "is_equal"),
    [
        ({}, True),
        ({"body": scale_block(3)}, False),
        ({"index_map": lambda i: (1 - i,)}, False),
        ({"step_count": 1}, False),
    ],
)
def test_kernels_are_equal_only_if_they_compute_the_same(changes, is_equal):
    graphs = [trace_kernel(body=scale_block(2)), trace_kernel(**{"body": scale_block(2)} | changes)]
    assert (len({compute_structure_key(*graph.kernels) for graph in graphs}) == 1) == is_equal
    assert (len({tuple(compute_fingerprints(graph, ["x"])) for graph in graphs}) == 1) == is_equal
    with jax.enable_x64(True):
        promoted = jax.make_jaxpr(build_promoted_function(graphs))(np.zeros((1, 16)))
    assert [eqn.primitive.name for eqn in promoted.eqns].count("scan") == (1 if is_equal else 2)


@pytest.mark.parametrize(
    "variants",
    [
        [{"body": lambda x, out, _, n=n: out.__setitem__(..., x[...] ** n)} for n in (-1, -2)],
        [{"body": lambda x, out, _, n=n: out.__setitem__(slice(4), x[n : n + 4])} for n in (0, 4)],
        [{"index_map": lambda i: (i,)}, {"index_map": lambda i: (1 - i,)}],
    ],
)
def test_different_kernels_in_a_loop_have_different_fingerprints(variants):
    def compute_fingerprint(options):
        run_loop = lambda x: [lax.fori_loop(0, 2, lambda _, x: launch_kernel(x, **options), x)]
        return compute_fingerprints(Graph(run_loop, [np.zeros(16, np.float32)]), ["x"])

    assert compute_fingerprint(variants[0]) == compute_fingerprint(variants[0]) != compute_fingerprint(variants[1])
