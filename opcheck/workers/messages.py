"""The data that a parent and its worker exchange. None of it needs JAX."""

import os
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from opcheck.findings import FindingKinds, Result
from opcheck.settings import Settings
from opcheck.workers.spec_config import SpecConfig


@dataclass(frozen=True)
class Job:
    """The spec file that one worker loads, and how it checks the ops."""

    file: str
    config: SpecConfig
    are_cores_busy: Any  # A `c_bool` in shared memory: whether every core has a worker.
    is_audit: bool = False
    slot: int = 0  # The index of the worker, which selects its accelerator.
    working_directory: str = field(default_factory=os.getcwd)
    # The options of a pytest process. Only a worker knows JAX's defaults, and so which of these were changed.
    parent_jax_config: dict[str, Any] = field(default_factory=dict)

    @property
    def settings(self) -> Settings:
        return self.config.settings


@dataclass(frozen=True)
class OpInfo:
    """What the parent needs to schedule and report an op."""

    name: str
    line: int  # 0 if the op is declared in another file.
    identity: Hashable  # Equal for the same op in every spec that imports it.
    timeout: float | None
    xfail: str | None
    raises: FindingKinds | None
    explore_share: float = 1.0  # Its fraction of the run's `explore` seconds.


@dataclass(frozen=True)
class SpecInfo:
    """The reply of a worker that has loaded its spec."""

    ops: list[OpInfo]
    device: str
    accelerator_count: int
    jax_version: str
    inherited_jax_config: dict[str, Any]  # The options of `Job.parent_jax_config` that differ from JAX's defaults.
    uses_mesh: bool = False  # If so, its worker needs every GPU.


@dataclass(frozen=True)
class RestartRequest:
    """The reply of a worker whose spec sets environment variables that JAX has already read."""

    variables: dict[str, str]


@dataclass(frozen=True)
class PreliminaryResult:
    """A confirmed finding that the worker has yet to shrink and diagnose. The final `Result` follows."""

    result: Result
