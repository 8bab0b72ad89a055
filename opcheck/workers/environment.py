"""The import path and the JAX configuration under which a spec is loaded. Nothing here imports JAX."""

import enum
import re
import sys
from dataclasses import dataclass, field
from typing import Any

# opcheck manages the caches and tracebacks itself. It also evaluates ops outside their domains, with and without jit,
# on arrays from the host, so with these debugging options a correct op would fail.
_UNSUPPORTED_OPTION = re.compile(
    r"jax_.*(cache|traceback|transfer_guard).*|jax_(debug_nans|debug_infs|disable_jit|default_device)", re.IGNORECASE
)
_PLATFORM_OPTION = re.compile(r"jax_platform(s|_name)", re.IGNORECASE)


@dataclass(frozen=True)
class Environment:
    pythonpath: tuple[str, ...] = ()  # Absolute paths, which go before `sys.path`.
    variables: dict[str, str] = field(default_factory=dict)
    jax_config: dict[str, Any] = field(default_factory=dict)  # The arguments of `jax.config.update`.

    def apply_overrides(self, overrides: Environment) -> Environment:
        return Environment(
            tuple(dict.fromkeys([*overrides.pythonpath, *self.pythonpath])),
            self.variables | overrides.variables,
            self.jax_config | overrides.jax_config,
        )


def is_jax_variable(name: str) -> bool:
    return name.startswith("JAX_") or name == "XLA_FLAGS"


def filter_inheritable_options(values: dict[str, Any], device: str) -> dict[str, Any]:
    """Return the JAX options or variables in `values` that a worker takes over. `device` is the `--device` setting."""
    return {
        name: value
        for name, value in values.items()
        if not _UNSUPPORTED_OPTION.fullmatch(name) and (device == "auto" or not _PLATFORM_OPTION.fullmatch(name))
    }


def filter_changed_options(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Omit an option that `defaults` lacks: some of JAX's modules register theirs only when they are imported."""
    return {name: value for name, value in values.items() if name in defaults and value != defaults[name]}


def read_jax_config() -> dict[str, Any]:
    """Return the options of this process that can be written as literals. Empty if it has not imported JAX."""
    if "jax" not in sys.modules:
        return {}
    values = {
        name: value.name.lower() if isinstance(value, enum.Enum) else value
        for name, value in sys.modules["jax"].config.values.items()
    }
    return {name: value for name, value in values.items() if isinstance(value, bool | int | float | str | None)}
