"""Classifying source files by owner, so that reports point at the user's code. Does not import JAX."""

import os
import sysconfig
from importlib.util import find_spec

_JAX_DIRECTORY = os.path.dirname(getattr(find_spec("jax"), "origin", "")) + os.sep
_OPCHECK_DIRECTORY = os.path.dirname(__file__) + os.sep
_LIBRARY_DIRECTORIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})


def is_opcheck_file(file: str) -> bool:
    return file.startswith(_OPCHECK_DIRECTORY)


def is_library_file(file: str) -> bool:
    """Whether `file` belongs to the standard library, JAX, opcheck or any installed package."""
    prefixes = (*_LIBRARY_DIRECTORIES, _JAX_DIRECTORY, _OPCHECK_DIRECTORY, "<frozen")
    return file.startswith(prefixes) or "site-packages" in file


def is_framework_file(file: str) -> bool:
    """Whether `file` belongs to the standard library, JAX or opcheck. Other installed packages do not count."""
    is_standard_library = is_library_file(file) and "site-packages" not in file
    return is_standard_library or file.startswith((_JAX_DIRECTORY, _OPCHECK_DIRECTORY))
