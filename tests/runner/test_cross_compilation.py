"""Compiling for a GPU without one. Most tests here need the `compile` extra."""

import importlib.util
from pathlib import Path

import pytest
from helpers import PROJECT_ROOT, run_specs, write_spec

HAS_PLUGIN = importlib.util.find_spec("jax_cuda13_plugin") is not None
needs_plugin = pytest.mark.skipif(not HAS_PLUGIN, reason="needs JAX's CUDA plugin")

OPS_SPEC = """
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    identity_p = Primitive("cpu_identity")
    identity_p.def_abstract_eval(lambda x: x)
    mlir.register_lowering(identity_p, lambda context, x: [x], platform="cpu")
    inputs = {"x": floats(3)}

    gpu_only = opcheck.op(lambda x: jnp.sin(x), inputs=inputs, devices=["gpu"])
    cpu_backward = opcheck.op(lambda x: 2 * x, inputs=inputs)
    cpu_backward.grad(lambda g, x: identity_p.bind(2 * g))
    faulty_impl = opcheck.op(lambda x: 2 * x, inputs=inputs, wrt=[])
    faulty_impl.impl("gpu")(lambda x: identity_p.bind(2 * x))
    host = doubling()
    eigenvalues = opcheck.op(lambda a: jnp.linalg.eigvals(a), inputs={"a": floats((2, 2))}, wrt=[])
"""
OWN_PROGRAMS_SPEC = f"""
    import sys
    sys.path.append({str(PROJECT_ROOT / "benchmarks")!r})
    from common_ops import OPS
    from opcheck.checks.registry import CHECKS
    from opcheck.diagnostics.pass_bisection import OPTIONAL_PASSES
    from opcheck.execution import bundled_program, compile_tasks, placement
    from opcheck.execution.batch import Depth
    from opcheck.execution.evaluator import Precision
    from opcheck.execution.op_instance import OpInstance
    from opcheck.generation.plan import Plan
    from opcheck.runner.cross_compilation import create_compile_only_device

    tasks = []
    start_task = compile_tasks.CompileTask.__init__
    compile_tasks.CompileTask.__init__ = lambda task, *args: tasks.append(task) or start_task(task, *args)
    bundles = set()
    add_graph = bundled_program.ProgramBundle.add_graph
    bundled_program.ProgramBundle.add_graph = lambda bundle, graph: bundles.add(bundle) or add_graph(bundle, graph)

    function, shapes = OPS["layer_norm"]
    layer_norm = opcheck.op(function, inputs={{name: floats(shape) for name, shape in shapes.items()}})
    gpu = create_compile_only_device("h100")
    signature = Plan(layer_norm, 0, None).sources[0].signature
    instance = OpInstance(layer_norm, signature, placement.DevicePlacement(gpu, gpu))
    for check in CHECKS:
        if check.start_compiles:
            check.start_compiles(instance, Depth.THOROUGH)
    rule = instance.vjp.rule
    rule.unoptimized_program
    rule.vectorize_function(rule.input_types, 3).get_program(Precision.NATIVE)
    rule.compile_with_options({{"xla_disable_hlo_passes": ",".join(OPTIONAL_PASSES)}})
    assert bundles and all(bundle.start_compile() for bundle in bundles)
    assert len(tasks) >= 5 and all(task.executable for task in tasks)
    del layer_norm
    op = doubling()
"""


@pytest.mark.skipif(HAS_PLUGIN, reason="needs an environment without the plugin")
def test_missing_plugin_is_an_error():
    spec_path = write_spec(Path("spec.py"), OPS_SPEC)
    process = run_specs(spec_path, "-k", "gpu_only", "--device", "cpu", "--compile-for", "h100")
    assert process.returncode == 2
    assert "compile extra" in process.stdout


@needs_plugin
def test_forward_and_backward_are_compiled_for_the_gpu():
    spec_path = write_spec(Path("spec.py"), OPS_SPEC)
    process = run_specs(spec_path, "--device", "cpu", "--compile-for", "h100", "--checks", "signature", "--jobs", 1)
    expected = {"gpu_only": "passed", "cpu_backward": "OpError", "faulty_impl": "OpError", "host": "passed"}
    assert process.verdicts == expected | {"eigenvalues": "passed"}
    assert "cuSOLVER" in process.ops["eigenvalues"]["skipped"]["compile for h100"]
    assert process.ops["gpu_only"]["checks"] == {"compile for h100": 1}
    assert "compile for h100" in process.ops["host"]["skipped"]


@needs_plugin
def test_own_programs_compile_for_the_gpu():
    spec_path = write_spec(Path("spec.py"), OWN_PROGRAMS_SPEC)
    process = run_specs(spec_path, "--device", "cpu", "--checks", "signature", "--no-cache")
    assert process.returncode == 0, process.stdout
