"""The settings and the environment of one spec. The command line and pytest both take them from here."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opcheck.settings import Settings
from opcheck.spec.pytest_config import find_pytest_config
from opcheck.workers.conftest_reader import Assignment, read_assignments
from opcheck.workers.environment import Environment, filter_inheritable_options, is_jax_variable


@dataclass(frozen=True)
class SpecConfig:
    settings: Settings
    environment: Environment
    # What the project's files give without any option. A replay command needs options only for the differences.
    project_settings: Settings
    project_environment: Environment
    conftest_assignments: list[Assignment]


def load_spec_config(
    file: str, working_directory: Path, options: Mapping[str, Any], overrides: Environment
) -> SpecConfig:
    """Read the project that contains `file`, then apply `overrides` and the `options`, which are `Settings` fields."""
    directory = Path(os.path.normpath(working_directory / file)).parent
    project_settings = Settings.from_project(directory, working_directory)
    settings = project_settings.apply_options(options)

    pytest_config = find_pytest_config(directory)
    root_directory = pytest_config.root_directory if pytest_config else _find_root(directory, working_directory)
    conftest_paths = _list_conftest_paths(directory, root_directory)
    last_assignments = {item.name: item for path in conftest_paths for item in read_assignments(path)}
    assignments = list(filter_inheritable_options(last_assignments, settings.device).values())
    values = {assignment.name: assignment.value for assignment in assignments if assignment.is_static}
    project_environment = Environment(
        pythonpath=tuple(map(str, pytest_config.pythonpath)) if pytest_config else (),
        variables={name: str(value) for name, value in values.items() if is_jax_variable(name)},
        jax_config={name: value for name, value in values.items() if not is_jax_variable(name)},
    )
    environment = project_environment.apply_overrides(overrides)
    return SpecConfig(settings, environment, project_settings, project_environment, assignments)


def _find_root(directory: Path, working_directory: Path) -> Path:
    """Return the top of the project that contains `directory`, when pytest has no configuration file."""
    ancestors = [directory, *directory.parents]
    project_directory = next((ancestor for ancestor in ancestors if (ancestor / "pyproject.toml").is_file()), directory)
    return working_directory if project_directory.is_relative_to(working_directory) else project_directory


def _list_conftest_paths(directory: Path, root_directory: Path) -> list[Path]:
    """Return the files that `pytest` without arguments has loaded, in order, when it collects `directory`."""
    startup_directories = [root_directory, *sorted(root_directory.glob("test*/"))]
    ancestors = [ancestor for ancestor in (directory, *directory.parents) if ancestor.is_relative_to(root_directory)]
    paths = [parent / "conftest.py" for parent in dict.fromkeys([*startup_directories, *reversed(ancestors)])]
    return list(filter(Path.is_file, paths))
