"""The pytest plugin. Every pytest run loads it, so it imports the rest of opcheck only when it needs it."""

import sys
from collections.abc import Generator
from pathlib import Path

import pytest

EXCLUSION_PREFIX = "opcheck did not load"  # Starts the skip reason of a file that discovery excludes.
OP_IDENTITY_KEY = pytest.StashKey[object]()
INITIAL_SYS_PATH = tuple(sys.path)  # Before any conftest.py or test module is imported.


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opcheck", "checking custom JAX gradients")
    group.addoption("--opcheck", action="store_true", help="check each custom rule that the tests call")
    group.addoption("--opcheck-json", metavar="FILE", help="with --opcheck, write a JSON report")
    group.addoption("--opcheck-html", metavar="FILE", help="with --opcheck, write an HTML report")
    group.addoption("--opcheck-repro", metavar="DIR", help="with --opcheck, write a script for each finding")
    # Each further option's destination is `opcheck_` followed by a field of `Settings`.
    group.addoption("--opcheck-source", action="append", metavar="PACKAGE", help="only its rules fail the run")
    group.addoption("--opcheck-ignore", action="append", metavar="RULE", help="a rule that is no derivative")
    group.addoption("--opcheck-device", help="auto, cpu or gpu")
    group.addoption("--opcheck-reference-device", help="auto, cpu or target")
    group.addoption("--opcheck-sanitize", help="auto, on or off")
    group.addoption("--opcheck-compile-for", help="a100, h100 or b200")
    group.addoption("--opcheck-checks", help="only these checks, separated by commas")
    group.addoption("--opcheck-points", type=int, help="the maximum number of points for each op")
    group.addoption("--opcheck-seed", type=int, help="the random seed")
    group.addoption("--opcheck-timeout", type=float, help="seconds for one compile or call")
    group.addoption("--opcheck-memory", type=float, help="gigabytes for one worker")
    group.addoption("--opcheck-strict", action="store_const", const=True, help="fail on notes too")
    group.addoption(
        "--opcheck-no-cache", dest="opcheck_cache", action="store_const", const=False, help="cache nothing between runs"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "opcheck: an op in a spec file")
    if not config.getoption("opcheck"):
        for name in ("json", "html", "repro", "source", "ignore"):
            if config.getoption(f"opcheck_{name}"):
                raise pytest.UsageError(f"--opcheck-{name} needs --opcheck.")
        return
    from opcheck.pytest_plugin.recording import RecordingPlugin
    from opcheck.settings import SpecError

    try:
        config.pluginmanager.register(RecordingPlugin(config))
    except SpecError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(
    file_path: Path, parent: pytest.Collector
) -> Generator[None, list[pytest.Collector], list[pytest.Collector]]:
    collectors = yield
    if file_path.suffix != ".py" or not (
        _is_in_spec_location(file_path, parent) or parent.session.isinitpath(file_path)
    ):
        return collectors
    from opcheck.pytest_plugin.collection import select_collectors

    return select_collectors(file_path, parent, collectors)


def _is_in_spec_location(path: Path, parent: pytest.Collector) -> bool:
    """pytest visits a whole project, in which a script may also declare an op. Such a script must not be executed."""
    root_path = parent.config.rootpath
    directories = [directory for directory in path.parents if directory not in root_path.parents]
    return path.stem.endswith("_spec") or any(directory.name == "specs" for directory in directories)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Keep the first item for each op, since several specs may import it.

    A spec cannot omit its duplicates itself, because a `file.py::op` argument may then exclude the only copy.
    """
    first_items: dict[object, pytest.Item] = {}
    for index, item in enumerate(items):
        first_items.setdefault(item.stash.get(OP_IDENTITY_KEY, index), item)
    items[:] = first_items.values()


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Name the excluded files, since pytest shows the reasons for skips only with -rs."""
    skips = [report.longrepr for report in terminalreporter.stats.get("skipped", [])]
    reasons = [skip[2].removeprefix("Skipped: ") for skip in skips if isinstance(skip, tuple)]
    exclusions = sorted({reason for reason in reasons if reason.startswith(EXCLUSION_PREFIX)})
    for exclusion in exclusions:
        terminalreporter.write_line(exclusion, yellow=True)
    if exclusions:
        terminalreporter.write_line("To check the ops in such a file, name it on the command line.")
