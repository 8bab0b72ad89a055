"""Choosing the collectors for a Python file, by the same rules as `opcheck run DIRECTORY`."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from opcheck.plain_text import sanitize_line
from opcheck.pytest_plugin import EXCLUSION_PREFIX
from opcheck.spec.discovery import SpecFinder, has_opcheck_import, has_spec_name, has_test_definition, is_test_module
from opcheck.spec.file_search import is_cyclic_link
lazy from opcheck.pytest_plugin.items import SpecFile, collect_ops

_FINDER_KEY = pytest.StashKey[SpecFinder]()


class CandidateFile(pytest.File):
    """A file that may be a spec. It is parsed only in `collect`, since pytest also visits the siblings of its paths."""

    def collect(self) -> Iterator[pytest.Item]:
        if any(map(is_cyclic_link, self.path.parents)):
            return
        finder = _get_finder(self.config)
        reason = finder.find_exclusion_reason(self.path)
        if reason is None:
            yield from collect_ops(self, is_known_spec=True)
        elif self.path.stem.endswith("_spec") or (
            has_spec_name(self.path) and has_opcheck_import(finder.get_source(self.path))
        ):
            # pytest-xdist forwards a skip to the terminal summary.
            pytest.skip(f"{EXCLUSION_PREFIX} {sanitize_line(self.nodeid or self.path.name)}: {reason}.")


def select_collectors(path: Path, parent: pytest.Collector, others: list[pytest.Collector]) -> list[pytest.Collector]:
    """Return the collectors for `path`, given the `others` that pytest and its plugins have chosen."""
    if is_test_module(path):
        return others
    if not parent.session.isinitpath(path):
        return others if path.name.startswith(".") else [*others, CandidateFile.from_parent(parent, path=path)]

    finder = _get_finder(parent.config)
    source = finder.get_source(path)
    is_spec = finder.find_exclusion_reason(path) is None
    has_tests = has_test_definition(source) or path.name.startswith("test_")
    is_known_spec = is_spec or has_opcheck_import(source)
    if not (is_spec or has_spec_name(path)) and (has_tests or not is_known_spec):
        return others
    # pytest treats any file on its command line as a test module, and would import it outside a worker.
    if is_known_spec and not has_tests:
        others = [collector for collector in others if not isinstance(collector, pytest.Module)]
    return [*others, SpecFile.from_parent(parent, path=path, is_known_spec=is_known_spec)]


def _get_finder(config: pytest.Config) -> SpecFinder:
    if _FINDER_KEY not in config.stash:
        config.stash[_FINDER_KEY] = SpecFinder(config.invocation_params.dir)
    return config.stash[_FINDER_KEY]
