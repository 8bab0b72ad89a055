"""The worker process: import one spec, then check its ops on request.

The parent imports this module too, and a restarted worker must set environment variables before JAX reads them. So
everything that imports JAX is imported inside a function.
"""

import faulthandler
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Hashable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opcheck import journal
from opcheck.findings import LoadError, OpError, Result
from opcheck.settings import SpecError
from opcheck.workers import descendants
from opcheck.workers.environment import filter_changed_options, is_jax_variable, read_jax_config
from opcheck.workers.messages import Job, OpInfo, PreliminaryResult, RestartRequest, SpecInfo
from opcheck.workers.startup import PRELOADED_MODULES, update_environment

if TYPE_CHECKING:
    from opcheck.spec.op import Op

type LoadReply = SpecInfo | RestartRequest | LoadError | SpecError

_GC_THRESHOLD = 200_000  # Tracing allocates many objects and few cycles.
_MAX_ERROR_LENGTH = 1000  # An XLA error can contain a whole program.
_TRACEBACK_FRAME_COUNT = 4  # The innermost frames locate an internal error.


def serve_requests(
    job: Job,
    variables: dict[str, str | None],
    cache_directory: Path | None,
    journal_buffer: Any,
    marker: int,
    connection: Connection,
    output_pipe: Connection,
    watchdog_pipe: Connection,
) -> None:
    """Send a `LoadReply` on `connection`, then answer each op name with its result, until killed."""
    _start_watchdog(watchdog_pipe, marker)
    _redirect_output(output_pipe)
    _configure_multiprocessing()
    journal.current = journal.Journal(journal_buffer)
    os.chdir(job.working_directory)
    update_environment(variables)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Otherwise the first worker takes most of a GPU.
    sys.path[:0] = job.config.environment.pythonpath
    configure_jax(job, cache_directory)

    ops, reply = load_spec(job)
    connection.send(reply)
    while ops:
        journal.current.begin_stage("idle")
        op_name, explore_share = connection.recv()
        journal.current.record_signature("", ())
        connection.send(_check_op(job, op_name, ops[op_name], explore_share, connection))


def _start_watchdog(watchdog_pipe: Connection, marker: int) -> None:
    """Kill this process and its children when the parent's end of the pipe closes, even during a hung kernel."""
    os.setsid()
    kill_command = [sys.executable, "-P", descendants.__file__, str(marker)]
    subprocess.Popen(["/bin/sh", "-c", 'read line; "$@"; kill -9 0', "sh", *kill_command], stdin=watchdog_pipe.fileno())
    descendants.mark_process(marker)


def _redirect_output(output_pipe: Connection) -> None:
    for descriptor in (1, 2):
        os.dup2(output_pipe.fileno(), descriptor)
    faulthandler.enable(output_pipe.fileno())
    faulthandler.register(signal.SIGUSR1, output_pipe.fileno())


def _configure_multiprocessing() -> None:
    """Give the user's own process pools Python's default start method, not the one that started this worker."""
    multiprocessing.set_start_method(None, force=True)
    # The default is forkserver. Each child then imports the spec to unpickle its task, and would import JAX again.
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)


def configure_jax(job: Job, cache_directory: Path | None) -> None:
    import jax

    from opcheck.execution import compile_tasks
    from opcheck.ir import compat_devices

    compile_tasks.all_cores_busy = job.are_cores_busy
    jax.config.update("jax_enable_compilation_cache", cache_directory is not None)
    jax.config.update("jax_compilation_cache_dir", str(cache_directory) if cache_directory else None)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Findings take source lines from jaxprs, not from XLA.
    gc.set_threshold(_GC_THRESHOLD)
    if cache_directory:
        compat_devices.delete_unreadable_cache_entries(cache_directory)
    # As a compiler, the CUDA plugin needs none of the libraries whose versions it checks when it starts a backend.
    if job.settings.device == "cpu" or (job.settings.compile_for and not compat_devices.has_nvidia_driver()):
        jax.config.update("jax_platforms", "cpu")


def _update_jax_config(values: dict[str, Any]) -> None:
    import jax

    for name, value in values.items():
        try:
            jax.config.update(name, value)
        except (AttributeError, TypeError, ValueError) as error:
            raise SpecError(f"The JAX option {name} cannot be set to {value!r}: {error}") from None


def load_spec(job: Job) -> tuple[dict[str, Op], LoadReply]:
    import jax

    from opcheck.execution.placement import describe_device, list_devices
    from opcheck.spec import loading

    default_jax_config = read_jax_config()
    inherited_jax_config = filter_changed_options(job.parent_jax_config, default_jax_config)
    try:
        _update_jax_config(job.config.environment.jax_config | inherited_jax_config)
    except SpecError as error:
        return {}, LoadError(job.file, str(error))
    initial_environment = dict(os.environ)
    path = Path(job.file).resolve()
    sys.argv = [job.file]
    journal.current.begin_stage("import")
    try:
        ops, load_error = loading.load_ops(path), None
    except BaseException as error:
        ops, load_error = {}, loading.build_load_error(error, path)
    os.chdir(job.working_directory)

    # Checked before the load error, which may be a result of the variables having had no effect.
    changed_variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("JAX_") and initial_environment.get(name) != value
    }
    if changed_variables:
        return {}, RestartRequest(changed_variables)
    if load_error:
        return {}, LoadError(job.file, load_error.message, load_error.line)
    try:
        available_devices = list_devices(job.settings.device)
    except SpecError as error:
        return {}, error
    device = available_devices[0]
    accelerator_count = 0 if device.platform == "cpu" else len(available_devices)
    jax_config = filter_changed_options(read_jax_config(), default_jax_config)
    op_infos = [_create_op_info(name, op, path, jax_config) for name, op in ops.items()]
    uses_mesh = accelerator_count > 0 and (_has_mesh_object() or any(op.mesh for op in ops.values()))
    return ops, SpecInfo(
        op_infos, describe_device(device), accelerator_count, jax.__version__, inherited_jax_config, uses_mesh
    )


def _has_mesh_object() -> bool:
    """Whether the spec, or a module that it imports, has built a mesh from the devices that it sees."""
    import jax

    return any(type(item) is jax.sharding.Mesh and not item.empty for item in gc.get_objects())


def _create_op_info(name: str, op: Op, spec_path: Path, jax_config: dict[str, Any]) -> OpInfo:
    file, line = op.origin
    return OpInfo(
        name, line if Path(file) == spec_path else 0, _compute_identity(op, jax_config), op.timeout, op.xfail, op.raises
    )


def _compute_identity(op: Op, jax_config: dict[str, Any]) -> Hashable:
    """Return a value that two specs share only if they import one op, and neither changes what is checked."""
    from opcheck.spec.op import OPTION_NAMES

    options = [getattr(op, name) for name in OPTION_NAMES if name != "name"]
    # Functions and arrays cannot be compared across processes.
    scalar_options = tuple(option if type(option) in (bool, int, float, str) else None for option in options)
    option_lengths = tuple(len(option) for option in options if isinstance(option, list | tuple | dict))
    variables = {name: value for name, value in os.environ.items() if is_jax_variable(name)}
    environment = frozenset((variables | jax_config).items())
    return op.identity, tuple(op.declaration_origins), scalar_options, option_lengths, environment


def _check_op(job: Job, op_name: str, op: Op, explore_share: float, connection: Connection) -> Result | LoadError:
    from opcheck.generation import saved_failures
    from opcheck.verdict import audit_op, check_op
    from opcheck.workers.sanitized import describe_process

    os.chdir(job.working_directory)
    try:
        if job.is_audit:
            return audit_op(op, job.settings, slot=job.slot)
        failure_path = (
            saved_failures.get_failure_path(os.path.relpath(job.file), op.display_name) if job.settings.cache else None
        )
        return check_op(
            op,
            job.settings.apply_options({"explore": (job.settings.explore or 0) * explore_share}),
            slot=job.slot,
            saved_at=failure_path,
            on_finding=lambda result: connection.send(PreliminaryResult(result)),
            sanitized=describe_process(job, op_name),
        )
    except SpecError as error:
        return LoadError(job.file, f"{op.display_name}: {error}", op.origin[1])
    except BaseException as error:
        return Result(op.display_name).apply_findings([_describe_internal_error(error)])


def _describe_internal_error(error: BaseException) -> OpError:
    error_type = type(error).__name__
    message = f"opcheck could not finish checking this op. {error_type}: {str(error)[:_MAX_ERROR_LENGTH]}"
    frames = traceback.format_tb(error.__traceback__)[-_TRACEBACK_FRAME_COUNT:]
    evidence = [line for frame in frames for line in frame.splitlines()[:2]]  # Location and source, without carets.
    return OpError(message, reason=error_type, evidence=evidence)
