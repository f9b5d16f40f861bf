"""Putting a checkpoint's leaves into a tree by name, and listing those that have no match."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxanalog._src.storage.checkpoint import array_store, leaf_names
from jaxanalog._src.storage.checkpoint.folders import Saved


@dataclasses.dataclass
class Exceptions:
    """The leaves that a choice of hardware treats otherwise.

    Attributes:
        given: Those that have been worked out from the saved ones.
        aside: Prefixes of those that stay as the tree has them.
        optional: Tests for those that are loaded only if both sides have them, with one shape.
    """

    given: dict[str, Any] = dataclasses.field(default_factory=dict)
    aside: list[str] = dataclasses.field(default_factory=list)
    optional: list[Callable[[str], bool]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Filler:
    """Fills the parts of one checkpoint."""

    saved: Saved
    strict: bool
    exceptions: Exceptions = dataclasses.field(default_factory=Exceptions)
    missing: list[str] = dataclasses.field(default_factory=list)
    unexpected: list[str] = dataclasses.field(default_factory=list)

    def filled(self, part: str, tree: Any) -> Any:
        """Return a new tree with the saved leaves. It shares no buffer with the old one."""
        (leaves, rebuild), given = leaf_names.flatten(part, tree), self.exceptions.given
        entries = {
            k: v for k, v in self.saved.record["arrays"].items() if leaf_names.is_within(k, [part])
        }

        def counts(name: str) -> bool:
            if name in given or leaf_names.is_within(name, self.exceptions.aside):
                return False
            fits = name in leaves and name in entries
            fits = fits and np.shape(leaves[name]) == array_store.shape_of(entries[name])
            return fits or not any(test(name) for test in self.exceptions.optional)

        wanted = {name: leaf for name, leaf in leaves.items() if counts(name)}
        self.missing += [name for name in wanted if name not in entries]
        self.unexpected += [name for name in entries if name not in leaves and counts(name)]
        if self.strict and (self.missing or self.unexpected):
            self._refuse(part)
        new = given | array_store.read(
            self.saved, {k: a for k, a in wanted.items() if k in entries}
        )
        return rebuild({k: new[k] if k in new else _kept(k, leaf) for k, leaf in leaves.items()})

    def _refuse(self, part: str) -> None:
        def listed(verb: str, names: list[str]) -> list[str]:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            return [f"{verb} {', '.join(names[:3])}{more}"] if names else []

        faults = listed("lacks", self.missing) + listed("has the unexpected", self.unexpected)
        other = "" if part == "model" else f"leave out {part}, or "
        raise ValueError(
            f"{self.saved.path} {', and '.join(faults)}; load into the {part} that was saved,"
            f" or {other}pass strict=False to load the rest"
        )


def _kept(name: str, leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise ValueError(
            f"{name} is abstract, and gets no value from the checkpoint; build the model for real,"
            " or load into one like the saved one and convert that"
        )
    return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf
