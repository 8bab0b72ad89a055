"""Reading pytest's configuration file without pytest, so that the command line imports what pytest would."""

import configparser
import shlex
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# The section of each file, in pytest's order of precedence.
_SECTION_BY_FILE_NAME = {
    "pytest.toml": "pytest",
    ".pytest.toml": "pytest",
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "pyproject.toml": "pytest",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}


@dataclass(frozen=True)
class PytestConfig:
    root_directory: Path
    pythonpath: tuple[Path, ...]


def find_pytest_config(directory: Path) -> PytestConfig | None:
    """Return the nearest configuration at or above the absolute `directory`."""
    for ancestor in (directory, *directory.parents):
        for path in filter(Path.is_file, (ancestor / name for name in _SECTION_BY_FILE_NAME)):
            try:
                section = _read_section(path)
                if section is None:
                    continue
                value = section.get("pythonpath", [])
                entries = shlex.split(value) if isinstance(value, str) else value
                return PytestConfig(ancestor, tuple((ancestor / entry).resolve() for entry in entries))
            except ValueError, OSError, TypeError, AttributeError, configparser.Error:
                continue  # The file belongs to other tools, which report that it is invalid.
    return None


def _read_section(path: Path) -> dict[str, Any] | None:
    content = path.read_text(encoding="utf-8-sig")
    section_name = _SECTION_BY_FILE_NAME[path.name]
    if path.suffix != ".toml":
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string(content)
        return dict(parser[section_name]) if parser.has_section(section_name) else None
    document = tomllib.loads(content)
    tables = document.get("tool", {}) if path.name == "pyproject.toml" else document
    section = tables.get(section_name)
    return section and section.get("ini_options", section)
