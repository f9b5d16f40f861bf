"""What the user says about a PyTorch model, where its state dict does not."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config, setting


def _patterns(name: str, value: Any) -> tuple[str, ...]:
    values = [value] if isinstance(value, str) else value
    each = {"kind": str, "example": "a key, in which * stands for any text"}
    return checks.several(name, values, each=checks.instance, at_least_one=False, **each)


def _rename(name: str, value: Any) -> Any:
    if callable(value):
        return checks.function(name, value, arguments=("key",))
    example = "a function, or a dict of regular expressions and their replacements"
    for pattern, new in checks.instance(name, value, kind=Mapping, example=example).items():
        try:
            re.sub(pattern, new, "")
        except (re.error, TypeError, IndexError) as error:
            raise ValueError(f"{name} has {pattern!r}: {new!r} ({error}); use {example}") from None
    return dict(value)


def _flatten(name: str, value: Any) -> dict[str, int]:
    example = "a dict of layers and their inputs' channels, such as {'fc1': 32}"
    given = checks.instance(name, value, kind=Mapping, example=example).items()
    return {path: checks.integer(f"{name}[{path!r}]", n, at_least=1) for path, n in given}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TorchLayout(Config):
    """How a PyTorch model differs from its Flax counterpart. One layout serves both directions.

    Attributes:
        rename: Changes each default key, such as "blocks.0.fc.weight", into PyTorch's: a function,
            or a dict of regular expressions and their replacements, which are applied in turn.
        transposed: Keys of matrices that are stored `[inputs, outputs]`, as GPT-2's are.
        ignore: Keys of the state dict that are not weights of this model.
        flatten: The dense layers whose input is a flattened image, by path, each with that image's
            channels. It is required, if only as `{}`, where a layer's size leaves that open.
        pack_attention: Whether attention has the keys of `torch.nn.MultiheadAttention`, or else
            "query", "key", "value" and "out".
        check_padding: Refuse a convolution whose "SAME" padding PyTorch's layer does not have.
    """

    rename: Callable[[str], str] | Mapping[str, str] | None = setting(None, _rename)
    transposed: tuple[str, ...] = setting((), _patterns)
    ignore: tuple[str, ...] = setting((), _patterns)
    flatten: Mapping[str, int] | None = setting(None, _flatten)
    pack_attention: bool = setting(True, checks.flag)
    check_padding: bool = setting(True, checks.flag)

    def _renamed(self, keys: list[str]) -> list[str]:
        if callable(self.rename):
            return [str(self.rename(key)) for key in keys]
        for pattern, new in (self.rename or {}).items():
            if not any(re.search(pattern, key) for key in keys):
                remedy = checks.suggest(pattern, keys)
                raise ValueError(f"rename has {pattern!r}, which matches no key; {remedy}")
            keys = [re.sub(pattern, new, key) for key in keys]
        return keys


def matches(key: str, patterns: Iterable[str]) -> bool:
    """Return whether a key is one of these, in which `*` stands for any text."""
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)
