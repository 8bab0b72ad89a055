"""Listing the Python files under a directory, in the order in which pytest collects them."""

from collections.abc import Iterator
from pathlib import Path

_IGNORED_DIRECTORY_NAMES = ("__pycache__", "node_modules")
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta/history")
# The rest of pytest's default `norecursedirs`. These usually hold copies of the project's files.
_BUILD_DIRECTORY_PATTERNS = ("*.egg", "_darcs", "build", "CVS", "dist", "venv", "{arch}")


def iterate_python_files(directory: Path) -> Iterator[Path]:
    """Follow symbolic links, and omit hidden files and virtual environments. An unreadable directory is yielded."""
    try:
        paths = list(directory.iterdir())
    except OSError:
        yield directory
        return
    for path in sorted(paths, key=lambda path: (path.name != "__init__.py", path.name)):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            if path.suffix == ".py":
                yield path
        elif not _is_ignored_directory(path) and not is_cyclic_link(path):
            yield from iterate_python_files(path)


def is_cyclic_link(path: Path) -> bool:
    """Return whether `path` is a symbolic link to a directory that contains one of the parents of `path`."""
    if not path.is_symlink():
        return False
    target = path.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in path.absolute().parents)


def is_in_build_directory(relative_path: Path) -> bool:
    return any(parent.match(pattern) for parent in relative_path.parents for pattern in _BUILD_DIRECTORY_PATTERNS)


def _is_ignored_directory(path: Path) -> bool:
    return path.name in _IGNORED_DIRECTORY_NAMES or any((path / marker).is_file() for marker in _ENVIRONMENT_MARKERS)
