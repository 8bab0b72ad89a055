"""A jaxpr with its `jit` calls inlined and its dead code removed, so that patterns match across those calls."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from opcheck.array_types import is_key
from opcheck.ir import compat, compat_calls
from opcheck.ir.graph import Eqn, Jaxpr, list_subjaxprs

type Atom = Any  # A variable or a literal.


class FlatJaxpr:
    """It has the attributes of a jaxpr that an interpreter reads. Loops, branches and custom rules stay nested."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.invars = list(jaxpr.invars)
        self.eqns: list[Eqn] = []
        self._constants: dict[Atom, Any] = {}
        self.outvars = self._inline_jaxpr(jaxpr, self.invars)
        self._remove_dead_equations()
        self.constvars, self.consts = list(self._constants), list(self._constants.values())
        self._producers = {var: eqn for eqn in self.eqns for var in eqn.outvars}
        self._consumers: dict[int, list[Eqn]] = defaultdict(list)  # By the id of an atom: literals are unhashable.
        for eqn in self.eqns:
            for atom_id in dict.fromkeys(map(id, eqn.invars)):
                self._consumers[atom_id].append(eqn)

    def get_producer(self, atom: Atom) -> Eqn | None:
        return None if isinstance(atom, core.Literal) else self._producers.get(atom)

    def get_consumers(self, atom: Atom) -> list[Eqn]:
        return self._consumers[id(atom)]

    def get_constant(self, atom: Atom) -> np.ndarray | None:
        """Return the value of a literal or a closed-over array, or of a cast or a broadcast of one."""
        if not (eqn := self.get_producer(atom)):
            value = atom.val if isinstance(atom, core.Literal) else self._constants.get(atom)
            is_concrete = value is not None and not isinstance(value, jax.core.Tracer) and not is_key(value)
            return np.array(value, atom.aval.dtype) if is_concrete else None
        if eqn.primitive.name not in ("convert_element_type", "broadcast_in_dim"):
            return None
        if (operand := self.get_constant(eqn.invars[0])) is None:
            return None
        if eqn.primitive.name == "convert_element_type":
            return operand.astype(atom.aval.dtype)
        new_axes = [axis for axis in range(atom.aval.ndim) if axis not in eqn.params["broadcast_dimensions"]]
        return np.broadcast_to(np.expand_dims(operand, new_axes), atom.aval.shape)

    def _inline_jaxpr(self, jaxpr: Jaxpr, operands: Sequence[Atom], call_site: Eqn | None = None) -> list[Atom]:
        """Append the equations of `jaxpr` with new variables, since several calls may share it.

        JAX caches the jaxpr of `jnp.where` with its first caller's source line, so `call_site` replaces that.
        """
        renamed = dict(zip(jaxpr.invars, operands)) | {var: var for var in jaxpr.constvars}
        self._constants.update(zip(jaxpr.constvars, jaxpr.consts))

        def rename_atoms(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, core.Literal) else renamed[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            if eqn.primitive.name in compat.PLAIN_CALLS:
                results = self._inline_jaxpr(
                    list_subjaxprs(eqn)[0],
                    rename_atoms(eqn.invars),
                    call_site or (eqn if compat_calls.is_array_function_call(eqn) else None),
                )
            else:
                results = [core.Var(var.aval) for var in eqn.outvars]
                source_info = (call_site or eqn).source_info
                self.eqns.append(eqn.replace(invars=rename_atoms(eqn.invars), outvars=results, source_info=source_info))
            renamed.update(zip(eqn.outvars, results))
        return rename_atoms(jaxpr.outvars)

    def _remove_dead_equations(self) -> None:
        live_ids = set(map(id, self.outvars))
        live_eqns = []
        for eqn in reversed(self.eqns):
            if eqn.effects or not live_ids.isdisjoint(map(id, eqn.outvars)):
                live_ids.update(map(id, eqn.invars))
                live_eqns.append(eqn)
        self.eqns = live_eqns[::-1]
