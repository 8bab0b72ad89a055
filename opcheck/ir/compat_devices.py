"""JAX's private names for its backends and its compilation cache. They are the same in JAX 0.11.2 and 0.12.2."""

from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from jax._src import compilation_cache, hardware_utils, xla_bridge


def has_nvidia_driver() -> bool:
    return hardware_utils.has_visible_nvidia_gpu()


def find_cuda_error() -> str | None:
    """Return why an installed CUDA plugin gave no backend. JAX only logs that, and continues on the CPU."""
    if "cuda" in xla_bridge._backend_factories:
        return xla_bridge._backend_errors.get("cuda")
    for entry_point in entry_points(group="jax_plugins"):
        if "cuda" in entry_point.value:
            try:
                entry_point.load().initialize()
            except Exception as error:
                return f"{type(error).__name__}: {error}"
    return None


def delete_unreadable_cache_entries(cache_directory: Path) -> None:
    """Make JAX delete each entry that it fails to read. Otherwise it recompiles, and keeps the entry, in every run."""
    read_entry = compilation_cache.get_executable_and_time

    def read_or_delete_entry(cache_key: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return read_entry(cache_key, *args, **kwargs)
        except Exception:
            (cache_directory / f"{cache_key}-cache").unlink(missing_ok=True)
            return None, None

    compilation_cache.get_executable_and_time = read_or_delete_entry
