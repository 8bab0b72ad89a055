"""The command that checks one op again, with the same settings and in the same environment."""

import os
import shlex
from collections.abc import Iterator
from typing import Any

from opcheck.settings import Settings
from opcheck.workers.environment import Environment
from opcheck.workers.messages import Job
from opcheck.workers.op_selector import format_selector

_REPLAYED_SETTINGS = "points checks device reference_device sanitize compile_for timeout memory strict".split()


def format_replay_command(job: Job, op_name: str, inherited_jax_config: dict[str, Any]) -> str:
    """`inherited_jax_config` holds the options of `job.parent_jax_config` that differ from JAX's defaults."""
    environment = job.config.environment.apply_overrides(Environment(jax_config=inherited_jax_config))
    arguments = ["opcheck", "audit" if job.is_audit else "run", format_selector(job.file, op_name)]
    arguments += _iterate_settings_arguments(job.config.settings, job.config.project_settings)
    arguments += _iterate_environment_arguments(environment, job.config.project_environment, job.working_directory)
    return shlex.join(arguments)


def _iterate_settings_arguments(settings: Settings, project_settings: Settings) -> Iterator[str]:
    yield from ("--seed", str(settings.seed))
    for name in ("source", "ignore"):
        if getattr(settings, name) != getattr(project_settings, name):
            yield from [*(f"--{name}", value) for value in getattr(settings, name)]
    for setting in _REPLAYED_SETTINGS:
        value = getattr(settings, setting)
        if value == getattr(Settings(), setting) == getattr(project_settings, setting):
            continue
        name = setting.replace("_", "-")
        match value:
            case bool():
                yield f"--{name}" if value else f"--no-{name}"
            case tuple():
                yield from (f"--{name}", ",".join(value))
            case float():
                yield from (f"--{name}", f"{value:g}")
            case _:
                yield from (f"--{name}", str(value))


def _iterate_environment_arguments(
    environment: Environment, project_environment: Environment, working_directory: str
) -> Iterator[str]:
    if environment.pythonpath != project_environment.pythonpath:
        for entry in environment.pythonpath:
            yield from ("--pythonpath", os.path.relpath(entry, working_directory))
    for name, value in environment.variables.items():
        if (name, value) not in project_environment.variables.items():
            yield from ("--env", f"{name}={value}")
    for name, value in environment.jax_config.items():
        if (name, value) not in project_environment.jax_config.items():
            yield from ("--jax-config", f"{name}={_format_literal(value)}")


def _format_literal(value: Any) -> str:
    """Return `value` as `--jax-config` parses it, which needs no quotes around a word."""
    is_word = isinstance(value, str) and value.isidentifier() and value.lower() not in ("true", "false", "none")
    return value if is_word else repr(value)
