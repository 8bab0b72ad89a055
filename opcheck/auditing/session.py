"""A recording that starts when the program imports JAX, which it may first configure through the environment."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from opcheck.auditing.ownership import ProjectSources
from opcheck.findings import Report
from opcheck.settings import Settings, SpecError
lazy from opcheck.auditing.custom_rule import CustomRule
lazy from opcheck.auditing.program_recording import ProgramRecording
lazy from opcheck.auditing.sites import RuleUsage

NO_RULES_MESSAGE = "The run reached no custom rule (jax.custom_vjp, jax.custom_jvp or hijax) other than JAX's own."


class RecordingSession:
    def __init__(self, settings: Settings, directory: Path) -> None:
        if "gradient" not in settings.checks:
            raise SpecError("checks must include gradient to check the recorded rules.")
        self.settings = settings
        self._sources = ProjectSources(settings.source, directory)
        self._recording: ProgramRecording | None = None
        self._origin = ""
        self._exit_stack = ExitStack()

    def start_recording(self) -> None:
        if "jax" in sys.modules:
            self._install_hooks()
        else:
            self._exit_stack.callback(_ImportHook("jax", self._install_hooks).remove_hook)

    def stop_recording(self) -> None:
        self._exit_stack.close()

    def set_origin(self, origin: str) -> None:
        """Attribute the following calls to the test `origin`."""
        self._origin = origin
        if self._recording:
            self._recording.replay_queue.replay_runs()
            self._recording.recorder.origin = origin

    def collect_usages(self) -> dict[CustomRule, RuleUsage]:
        return self._recording.collect_usages() if self._recording else {}

    def check_rules(self, report: Report) -> Iterator[None]:
        """Add each rule's result to `report`, and yield after each. The recorded values are then released."""
        try:
            if self._recording:
                yield from self._recording.check_rules(report)
        finally:
            self.stop_recording()
            self._recording = None

    def validate_names(self, report: Report) -> None:
        """Raise `SpecError` for a name in `source` or `ignore` that matches nothing."""
        self._sources.validate_sources()
        self._sources.validate_ignored_names(self.settings.ignore, [result.name for result in report.ops])

    def _install_hooks(self) -> None:
        self._recording = ProgramRecording(self.settings, self._sources)
        self._recording.recorder.origin = self._origin
        self._exit_stack.enter_context(self._recording.record_rules())


class _ImportHook:
    """Calls `callback` as soon as the module `name` has been imported."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._is_searching = False
        sys.meta_path.insert(0, self)

    def remove_hook(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        spec: Any = importlib.util.find_spec(name)
        self._is_searching = False
        execute_original = spec.loader.exec_module

        def execute_module(module: ModuleType) -> None:
            execute_original(module)
            self.remove_hook()
            self._callback()

        spec.loader.exec_module = execute_module
        return spec
