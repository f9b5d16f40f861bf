"""The rules of `convert`: which of a model's layers get which tiles, by path or by type."""

import fnmatch
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxanalog._src.base import checks
from jaxanalog._src.model.programming import named
from jaxanalog._src.read.tile_config import TileConfig, check_tile

Selector = str | type
Rules = Sequence[tuple[Selector, TileConfig | None]] | Mapping[Selector, TileConfig | None]

_EXAMPLE = "pairs of a path or a type, and a tile or None, such as [('head', None)]"


class DigitalLayerWarning(UserWarning):
    """A weight matrix stays digital, or may do so, though no rule has excluded it.

    A rule that gives the weight None silences the warning. To make it an error instead:

    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", DigitalLayerWarning)
    """


class Candidate(NamedTuple):
    """A layer, or a bare parameter, that has a weight matrix.

    Attributes:
        paths: The candidate's first path, and then any others by which it is reached.
        kinds: The type of its module, and then the types of the modules around that.
        obstacle: The reason for which it must stay digital, or None if it can be analog.
        is_on_request: Whether a rule for its exact type or path overcomes the obstacle.
    """

    paths: tuple[str, ...]
    kinds: tuple[type, ...]
    obstacle: str | None = None
    is_on_request: bool = False

    def is_matched(self, selector: Selector) -> bool:
        """Return whether a selector matches this candidate, or a module around it."""
        if isinstance(selector, type):
            return any(issubclass(kind, selector) for kind in self.kinds)
        return any(
            outer == selector or fnmatch.fnmatchcase(outer, selector)
            for path in self.paths
            for outer in outer_paths(path)
        )

    def is_named(self, selector: Selector) -> bool:
        """Return whether a selector names this candidate itself, with no wildcard."""
        return (
            issubclass(self.kinds[0], selector)
            if isinstance(selector, type)
            else selector in self.paths
        )


def outer_paths(path: str) -> list[str]:
    """Return a path, and then the paths around it: "a/b/c" gives "a/b/c", "a/b" and "a"."""
    parts = path.split("/")
    return ["/".join(parts[:n]) for n in range(len(parts), 0, -1)]


def join(path: str, name: str) -> str:
    """Return the path of `name` within the module at `path`. The model's own path is empty."""
    return f"{path}/{name}" if path else name


def joined(path: Sequence[object]) -> str:
    """Return a sequence of attribute names and indices as a path, such as "blocks/0/mlp"."""
    return "/".join(map(str, path))


def _checked(rules: object) -> list[tuple[Selector, TileConfig | None]]:
    """Return a user's rules as a list of pairs."""
    pairs = list(rules.items()) if isinstance(rules, Mapping) else rules
    if not isinstance(pairs, list | tuple):
        raise TypeError(f"rules is {checks.describe(pairs)}; use {_EXAMPLE}")
    for i, pair in enumerate(pairs):
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2
        if not is_pair or not isinstance(pair[0], str | type):
            raise TypeError(f"rules[{i}] is {checks.describe(pair)}; use {_EXAMPLE}")
        checks.optional(check_tile)(f"the tile of rules[{i}]", pair[1])
    return [(selector, tile) for selector, tile in pairs]


def _rule(number: int, selector: Selector) -> str:
    return f"rules[{number}] selects {getattr(selector, '__name__', repr(selector))}"


def _refuse_unmatched(number: int, selector: Selector, candidates: Sequence[Candidate]) -> None:
    if not any(candidate.is_matched(selector) for candidate in candidates):
        if isinstance(selector, type):
            kinds = sorted({kind.__name__ for c in candidates for kind in c.kinds})
            remedy = f"the types are {', '.join(kinds)}"
        else:
            paths = {outer for c in candidates for path in c.paths for outer in outer_paths(path)}
            remedy = checks.suggest(selector, paths)
        raise ValueError(f"{_rule(number, selector)}, which matches no weight matrix; {remedy}")


def choose(
    candidates: Sequence[Candidate], tile: TileConfig | None, rules: Rules
) -> tuple[dict[str, TileConfig], dict[str, str]]:
    """Apply the rules to the candidates. `tile` is for the candidates that no rule matches.

    Returns:
        The tile of each layer that becomes analog, by path. Then the obstacle of each weight that
        stays digital though no rule says so, by path. Each of those weights gets a warning.
    """
    tile, pairs = checks.optional(check_tile)("tile", tile), _checked(rules)
    if not candidates:
        raise ValueError(
            "model has nothing to convert: no dense layer, einsum or convolution; pass one that has"
        )
    for number, (selector, _) in enumerate(pairs):
        _refuse_unmatched(number, selector, candidates)

    chosen, obstacles, complaints, used = {}, {}, [], set()
    for candidate in candidates:
        first = next((i for i, (s, _) in enumerate(pairs) if candidate.is_matched(s)), None)
        wanted = tile if first is None else pairs[first][1]
        is_asked = first is not None and candidate.is_named(pairs[first][0])
        used.add(first)
        if wanted is None:
            continue
        if candidate.obstacle is None or (candidate.is_on_request and is_asked):
            chosen[candidate.paths[0]] = wanted
        else:
            kind, obstacles[candidate.paths[0]] = candidate.kinds[0].__name__, candidate.obstacle
            complaints.append(
                f"{named(candidate.paths[0])} ({kind}) stays digital: {candidate.obstacle}"
            )
    if not chosen:
        reason = (
            "; ".join(complaints) or "every layer is excluded; give tile, or a rule, a TileConfig"
        )
        raise ValueError(f"model has nothing to convert: {reason}")

    for message in complaints:
        silence = "A product with it raises, until a rule gives it None, which also silences this."
        warnings.warn(f"{message}. {silence}", DigitalLayerWarning, stacklevel=3)
    for number in sorted(set(range(len(pairs))) - used):
        shadowed = "but earlier rules decide all that it matches; move it up, or leave it out"
        warnings.warn(f"{_rule(number, pairs[number][0])}, {shadowed}", stacklevel=3)
    return chosen, obstacles
