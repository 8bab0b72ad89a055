"""Which rules belong to the project, and which of them are ignored. Does not import JAX."""

import importlib.metadata
import importlib.util
import os
import re
import tomllib
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from opcheck.authorship import is_library_file
from opcheck.settings import SpecError, validate_choices
from opcheck.spec.file_search import iterate_python_files


class ProjectSources:
    """`sources` are packages or directories. Without any, `directory` selects the `pyproject.toml` that names one."""

    def __init__(self, sources: Sequence[str], directory: Path) -> None:
        pyproject_paths = (ancestor / "pyproject.toml" for ancestor in (directory, *directory.parents))
        pyproject_path = next(filter(Path.is_file, pyproject_paths), None)
        self._root = pyproject_path.parent if pyproject_path else directory
        self._base_directories = directory, self._root
        self._is_explicit = bool(sources)
        self._sources = sources or _list_project_packages(pyproject_path)
        self._is_own_by_file: dict[str, bool] = {}

    def is_own_file(self, file: str) -> bool:
        if file not in self._is_own_by_file:
            # Located only now, since the program may first extend `sys.path`.
            paths = [*self._locate_source(source) for source in self._sources]
            is_selected = any(map(Path(file).resolve().is_relative_to, paths))
            self._is_own_by_file[file] = is_selected or not (self._is_explicit or is_library_file(file))
        return self._is_own_by_file[file]

    def validate_sources(self) -> None:
        for source in self._sources if self._is_explicit else ():
            if not self._locate_source(source):
                raise SpecError(f"The source {source!r} is neither a package that can be imported nor a directory.")

    def validate_ignored_names(self, names: Collection[str], reached_names: Collection[str]) -> None:
        """A name must be that of a rule that was reached, or be defined in the project, since a run may be partial."""
        for name in sorted(set(names) - set(reached_names)):
            definition = re.compile(rf"^\s*(?:(?:def|class) {re.escape(name)}\b|{re.escape(name)} = )", re.MULTILINE)
            files = filter(Path.is_file, iterate_python_files(self._root))
            if not any(definition.search(file.read_text(errors="replace")) for file in files):
                validate_choices("rule to ignore", [name], sorted(reached_names))

    def _locate_source(self, source: str) -> list[Path]:
        paths = [directory / source for directory in self._base_directories if os.path.exists(directory / source)]
        package, *submodules = source.split(".")
        with suppress(ImportError, ValueError):
            # Finding a submodule would import its package.
            if package.isidentifier() and (spec := importlib.util.find_spec(package)):
                for location in spec.submodule_search_locations or filter(None, [spec.origin]):
                    path = Path(location, *submodules)
                    paths += filter(Path.exists, [path, path.with_suffix(".py")])
        return [path.resolve() for path in paths]


def _list_project_packages(pyproject_path: Path | None) -> list[str]:
    """Return the import names of the distribution that the file names."""
    document = tomllib.loads(pyproject_path.read_text(encoding="utf-8-sig")) if pyproject_path else {}
    name = document.get("project", document.get("tool", {}).get("poetry", {})).get("name")
    if not isinstance(name, str):
        return []
    packages = {re.sub(r"[-.]", "_", name.lower())}
    with suppress(importlib.metadata.PackageNotFoundError, ValueError):
        packages.update(file.parts[0] for file in importlib.metadata.files(name) or () if file.suffix == ".py")
    return sorted(filter(str.isidentifier, packages))
