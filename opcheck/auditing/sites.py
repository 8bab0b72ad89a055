"""What is known about the calls of each custom rule."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opcheck.auditing.custom_rule import CustomRule
from opcheck.auditing.flat_call import FlatCall, FlatFunction
from opcheck.auditing.samples import Sample, SampleStore
from opcheck.auditing.sharded_call import ManualSharding
from opcheck.spec.calling import Call


@dataclass(eq=False)
class Variant:
    """The calls of one rule that have the same static configuration and input types, and so share their programs."""

    rule: CustomRule
    call: FlatCall | Call  # A `Call` if the rule belongs to an `Op`.
    configuration: Hashable  # Equal for the variants that differ only in their input types.
    decoders: list[Callable[[Any], Any]]  # For each recorded array: the arguments, and then the captured tracers.
    active_inputs: np.ndarray  # Whether the program differentiates with respect to each argument.
    enable_x64: bool
    mesh: Any  # The enclosing `AbstractMesh`, which may be empty.
    sharding: ManualSharding | None
    function: FlatFunction | None = None  # Of the decoded arrays. An `Op` needs none.
    failure_reason: str | None = None  # Why the calls could not be recorded.
    call_sites: dict[tuple[str, int], CallSite] = field(default_factory=dict)

    @property
    def has_samples(self) -> bool:
        return not all(call_site.store.is_empty for call_site in self.call_sites.values())

    def list_samples(self) -> list[tuple[CallSite, Sample]]:
        return [(call_site, sample) for call_site in self.call_sites.values() for sample in call_site.store.samples]

    def decode_arrays(self, arrays: Sequence[Any]) -> list[Any]:
        return [decode(array) for decode, array in zip(self.decoders, arrays)]


@dataclass(eq=False, repr=False)
class CallSite:
    """The calls of a variant from one source line. It is the observer of their markers."""

    variant: Variant
    location: tuple[str, int]
    dtypes: list[Any]
    store: SampleStore
    get_origin: Callable[[], str | None]  # The name of the current test, or None if nothing is to be recorded.

    def observe_arrays(self, arrays: Sequence[np.ndarray], batch_rank: int) -> None:
        if (origin := self.get_origin()) is not None:
            arrays = [array.astype(dtype, copy=False) for array, dtype in zip(arrays, self.dtypes)]
            self.store.add_calls(arrays, batch_rank, origin)

    def mark_active_inputs(self, is_active: Sequence[bool]) -> None:
        if self.get_origin() is not None:
            active_inputs = self.variant.active_inputs
            active_inputs |= np.array(is_active[: len(active_inputs)], bool)

    def __repr__(self) -> str:
        return self.variant.rule.name


@dataclass(eq=False)
class RuleUsage:
    variants: dict[Hashable, Variant] = field(default_factory=dict)
    nested_rules: set[CustomRule] = field(default_factory=set)
    failure_reason: str | None = None  # Why some of its calls belong to no variant.

    @property
    def is_differentiated(self) -> bool:
        return any(variant.active_inputs.any() for variant in self.variants.values())
