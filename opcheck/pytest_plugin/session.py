"""The state that all specs of a pytest run share."""

import ctypes
import multiprocessing
import os
import re
import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest

from opcheck.pytest_plugin import INITIAL_SYS_PATH
from opcheck.settings import Settings, get_cpu_count
from opcheck.workers.environment import Environment, filter_inheritable_options, is_jax_variable, read_jax_config
from opcheck.workers.messages import Job
from opcheck.workers.spec_config import load_spec_config
from opcheck.workers.startup import start_fork_server
from opcheck.workers.worker import Worker


class SessionState:
    """The job of each spec, and the single live worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._options = {field.name: config.getoption(f"opcheck_{field.name}", None) for field in fields(Settings)}
        self._pythonpath = [os.path.realpath(entry) for entry in config.getini("pythonpath")]
        self._working_directory = config.invocation_params.dir
        self._jobs: dict[Path, Job] = {}
        start_fork_server()
        xdist_worker_count = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
        self._are_cores_busy = multiprocessing.RawValue(ctypes.c_bool, xdist_worker_count >= get_cpu_count())
        self._worker: Worker | None = None
        config.add_cleanup(self.close_worker)

    def get_worker(self, spec_path: Path) -> Worker:
        """Return the worker for `spec_path`, replacing that of another spec."""
        if spec_path not in self._jobs:
            self._jobs[spec_path] = self._create_job(spec_path)
        if self._worker is None or self._worker.job is not self._jobs[spec_path]:
            self.close_worker()
            self._worker = Worker(self._jobs[spec_path])
        return self._worker

    def _create_job(self, spec_path: Path) -> Job:
        """Capture this process's configuration during collection, so that no test that runs later can change it."""
        file = os.path.relpath(spec_path, self._working_directory)
        added_entries = [os.path.abspath(entry) for entry in sys.path if entry not in INITIAL_SYS_PATH]
        # The spec loader adds these two itself.
        implicit_entries = (str(self._working_directory), str(spec_path.parent))
        pythonpath = [entry for entry in added_entries if entry not in implicit_entries] + self._pythonpath
        config = load_spec_config(file, self._working_directory, self._options, Environment(tuple(pythonpath)))

        device = config.settings.device
        variables = {name: value for name, value in os.environ.items() if is_jax_variable(name)}
        overrides = Environment(variables=filter_inheritable_options(variables, device))
        return Job(
            file,
            replace(config, environment=config.environment.apply_overrides(overrides)),
            self._are_cores_busy,
            slot=_get_xdist_worker_index(),
            working_directory=str(self._working_directory),
            parent_jax_config=filter_inheritable_options(read_jax_config(), device),
        )

    def close_worker(self) -> None:
        if self._worker:
            self._worker.close()


def _get_xdist_worker_index() -> int:
    """Return the number that ends the worker's id. That is `gw3` by default, and `--tx popen//id=gpu1` sets another."""
    match = re.search(r"\d+$", os.environ.get("PYTEST_XDIST_WORKER", ""))
    return int(match[0]) if match else 0


_STATE_KEY = pytest.StashKey[SessionState]()


def get_session_state(config: pytest.Config) -> SessionState:
    if _STATE_KEY not in config.stash:
        config.stash[_STATE_KEY] = SessionState(config)
    return config.stash[_STATE_KEY]
