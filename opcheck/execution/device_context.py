"""The JAX configuration under which programs are traced, compiled and run on one device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from opcheck.execution.bundled_program import ProgramBundle, can_bundle
from opcheck.execution.compile_tasks import CompileTask
from opcheck.ir.graph import Graph
from opcheck.journal import UserCodeError, track_stage

type Device = Any  # `jax.Device` is not valid as a type.
type CompilerOptions = dict[str, Any]

QUICK_CPU_OPTIONS = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
# The default level takes about 1.4 times as long to compile, and its programs run at a similar speed.
_BALANCED_CPU_OPTIONS = {"xla_backend_optimization_level": 1}
_QUICK_GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
_CPU_BATCH_ELEMENTS = 2**22  # A larger batch only overflows the CPU cache.
_ACCELERATOR_MEMORY_DIVISOR = 64  # Several workers share one accelerator.
_FLOAT64_BYTES = 8
# A call in a default run has 100 to 1,000 points, so the rest of a larger batch would be padding.
_MAX_CPU_ROWS = 128
_MAX_ACCELERATOR_ROWS = 1024

_open_bundles: WeakValueDictionary[DeviceContext, ProgramBundle] = WeakValueDictionary()


def is_accelerator(device: Device) -> bool:
    return bool(device.platform != "cpu")


@dataclass(frozen=True)
class DeviceContext:
    device: Device
    x64: bool = False
    mesh: Any = None

    @property
    def is_accelerator(self) -> bool:
        return is_accelerator(self.device)

    @contextmanager
    def activate(self) -> Iterator[None]:
        with jax.default_device(self.device), jax.enable_x64(self.x64), ExitStack() as stack:
            if self.is_accelerator:  # By default a GPU multiplies float32 matrices in TF32, with 10 mantissa bits.
                stack.enter_context(jax.default_matmul_precision("highest"))
            if self.mesh is not None:
                stack.enter_context(jax.set_mesh(self.mesh))
            yield

    @contextmanager
    def activate_for_callbacks(self) -> Iterator[None]:
        """Also enable x64 globally if it is needed: `activate` is local to a thread, and callbacks run on others."""
        global_x64 = jax.enable_x64.get_global()
        jax.config.update("jax_enable_x64", global_x64 or self.x64)
        try:
            with self.activate():
                yield
        finally:
            jax.config.update("jax_enable_x64", global_x64)

    def start_compile(
        self,
        function: Callable[..., Any],
        input_types: Iterable[Any],
        *,
        is_quick: bool,
        options: CompilerOptions | None = None,
    ) -> CompileTask:
        """Start compiling `function`: with `options` as `jit` would, and otherwise with less optimization.

        With `is_quick`, the compile takes the least time, and the program may run several times slower.
        """
        input_types = list(input_types)
        if is_quick and self.is_accelerator and self.mesh is None and not options:
            with self.activate(), track_stage("compile"):
                graph = Graph(function, input_types)
            if can_bundle(graph):
                return self._get_open_bundle().add_graph(graph)
            function = graph
        return self.start_separate_compile(function, input_types, is_quick=is_quick, options=options)

    def start_separate_compile(
        self,
        function: Callable[..., Any],
        input_types: Iterable[Any],
        *,
        is_quick: bool,
        options: CompilerOptions | None = None,
    ) -> CompileTask:
        if options is None:
            options = self.get_reduced_options(is_quick)
        with self.activate(), track_stage("compile"):
            # The new lambda bypasses JAX's cache of lowerings, which would keep every program alive.
            lowered = jax.jit(lambda *arrays: function(*arrays), keep_unused=True).lower(*input_types)

        def compile_program() -> Any:
            with self.activate():
                return lowered.compile(options)

        return CompileTask(compile_program, self.is_accelerator)

    def get_reduced_options(self, is_quick: bool) -> CompilerOptions:
        """Return the options for a program that is not the user's own `jit`."""
        if self.is_accelerator:
            return _QUICK_GPU_OPTIONS
        return QUICK_CPU_OPTIONS if is_quick else _BALANCED_CPU_OPTIONS

    def _get_open_bundle(self) -> ProgramBundle:
        bundle = _open_bundles.get(self)
        if not (bundle and bundle.is_open):
            bundle = _open_bundles[self] = ProgramBundle(self)
        return bundle

    def compute_max_rows(self, elements_per_point: int) -> int:
        """Return how many points one batch may hold, when each computes `elements_per_point` elements."""
        memory_bytes = None
        with suppress(jax.errors.JaxRuntimeError):  # A device that is only compiled for has no memory.
            memory_bytes = (self.device.memory_stats() or {}).get("bytes_limit") if self.is_accelerator else None
        if memory_bytes:
            max_elements = memory_bytes // (_FLOAT64_BYTES * _ACCELERATOR_MEMORY_DIVISOR)
        else:
            max_elements = _CPU_BATCH_ELEMENTS
        max_rows = _MAX_ACCELERATOR_ROWS if self.is_accelerator else _MAX_CPU_ROWS
        return int(np.clip(max_elements // max(elements_per_point, 1), 1, max_rows))


def start_bundle_compiles() -> None:
    """Compile the programs that were requested so far, concurrently with the others."""
    for bundle in list(_open_bundles.values()):
        with suppress(UserCodeError):  # The member that is at fault raises it again.
            bundle.start_compile()


def close_bundles() -> None:
    """Start new bundles, so that an op does not compile the programs that an earlier op never needed."""
    _open_bundles.clear()


@contextmanager
def disable_debug_options() -> Iterator[None]:
    """Disable the debugging options that a user may have set, which would stop a check at its first NaN."""
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False), jax.transfer_guard("allow"):
        yield
