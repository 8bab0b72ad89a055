"""Checks custom JAX gradients, and reports which value differs, at which input, and which rule causes it.

The public names load on first use, so that `opcheck --help` and the pytest plugin do not import JAX. They use a module
`__getattr__` rather than `lazy import`, which `sys.set_lazy_imports_filter` can make eager.
"""

TYPE_CHECKING = False  # Type checkers recognize the name, and importing `typing` would slow down startup.
if TYPE_CHECKING:
    from opcheck.api import audit, check
    from opcheck.drop_in.gradients import check_grads
    from opcheck.findings import (
        AliasedOutput,
        BadBatching,
        BadGradient,
        BadOptimization,
        BadOutput,
        BadSignature,
        BrokenProperty,
        Crash,
        Finding,
        Inconclusive,
        InvalidValue,
        MemoryViolation,
        MutatedInput,
        Nondeterministic,
        OpError,
        Result,
        StochasticOrder,
        Timeout,
    )
    from opcheck.ir.rewriting import Node, optimize, rewrite
    from opcheck.settings import SpecError
    from opcheck.spec.inputs import bools, drawn, floats, ints, keys, like, static
    from opcheck.spec.op import Op, op

__all__ = [
    "AliasedOutput",
    "BadBatching",
    "BadGradient",
    "BadOptimization",
    "BadOutput",
    "BadSignature",
    "BrokenProperty",
    "Crash",
    "Finding",
    "Inconclusive",
    "InvalidValue",
    "MemoryViolation",
    "MutatedInput",
    "Node",
    "Nondeterministic",
    "Op",
    "OpError",
    "Result",
    "SpecError",
    "StochasticOrder",
    "Timeout",
    "audit",
    "bools",
    "check",
    "check_grads",
    "drawn",
    "floats",
    "ints",
    "keys",
    "like",
    "op",
    "optimize",
    "rewrite",
    "static",
]

# The modules that define the public names, in search order. The first two do not import JAX.
_PUBLIC_MODULES = ("findings", "settings", "drop_in.gradients", "spec.inputs", "spec.op", "ir.rewriting", "api")


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in __all__:
        for module_name in _PUBLIC_MODULES:
            module = import_module(f"opcheck.{module_name}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'opcheck' has no attribute {name!r}", name=name, obj=import_module(__name__))


def __dir__() -> list[str]:
    return __all__
