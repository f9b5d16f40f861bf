"""Putting a checkpoint's leaves into a tree by name, and listing those that have no match."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.storage.checkpoint import array_store, leaf_names
from jaxanalog._src.storage.checkpoint.folders import Saved


@dataclasses.dataclass
class Exceptions:
    """The leaves that are not simply loaded, because the hardware is not the saved one.

    Attributes:
        given: The values of leaves that have been worked out from the saved ones, by name.
        aside: The prefixes of the names of leaves that stay as the tree has them.
        optional: Tests of names, for leaves that load only if both sides have them in one shape.
    """

    given: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    aside: list[str] = dataclasses.field(default_factory=list)
    optional: list[Callable[[str], bool]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Filler:
    """Puts one checkpoint's leaves into the model, the optimizer and the extra arrays in turn.

    Attributes:
        saved: The checkpoint.
        strict: Whether a leaf that only one side has is an error.
        exceptions: The leaves that are not simply loaded.
        missing: The names, so far, of leaves that the checkpoint lacks.
        unexpected: The names, so far, of saved leaves that have no place.
    """

    saved: Saved
    strict: bool
    exceptions: Exceptions = dataclasses.field(default_factory=Exceptions)
    missing: list[str] = dataclasses.field(default_factory=list)
    unexpected: list[str] = dataclasses.field(default_factory=list)

    def filled(self, part: str, tree: PyTree) -> PyTree:
        """Return a new tree with the saved leaves. It shares no buffer with the old one."""
        (leaves, rebuild), given = leaf_names.flatten(part, tree), self.exceptions.given
        saved = self.saved.index_file["arrays"]
        entries = {name: saved[name] for name in saved if leaf_names.is_within(name, [part])}

        def must_load(name: str) -> bool:
            if name in given or leaf_names.is_within(name, self.exceptions.aside):
                return False
            fits = name in leaves and name in entries
            fits = fits and np.shape(leaves[name]) == array_store.shape_of(entries[name])
            return fits or not any(test(name) for test in self.exceptions.optional)

        wanted = {name: leaf for name, leaf in leaves.items() if must_load(name)}
        self.missing += [name for name in wanted if name not in entries]
        self.unexpected += [name for name in entries if name not in leaves and must_load(name)]
        if self.strict and (self.missing or self.unexpected):
            self._refuse(part)
        targets = {name: leaf for name, leaf in wanted.items() if name in entries}
        new = given | array_store.read(self.saved, targets)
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


def _kept(name: str, leaf: PyTree) -> PyTree:
    """Return a copy of a leaf that gets no value from the checkpoint."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise ValueError(
            f"{name} is abstract, and gets no value from the checkpoint; build the model for real,"
            " or load into one like the saved one and convert that"
        )
    return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf
