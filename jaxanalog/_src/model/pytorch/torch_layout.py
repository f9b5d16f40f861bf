"""What the user says about a PyTorch model, where its state dict does not."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping

from jaxanalog._src.base import checks
from jaxanalog._src.base.frozen_config import Config, setting
from jaxanalog._src.model.programming import named
from jaxanalog._src.model.pytorch.links import Module, matrix_shape
from jaxanalog._src.read.convolution import Window


def _check_patterns(name: str, value: object) -> tuple[str, ...]:
    values = [value] if isinstance(value, str) else value
    example = "a key, in which * stands for any text"
    return checks.several(
        name, values, each=checks.instance, at_least_one=False, kind=str, example=example
    )


def _check_rename(name: str, value: object) -> Callable[[str], str] | Mapping[str, str]:
    if callable(value):
        return checks.function(name, value, arguments=("key",))
    example = "a function, or a dict of regular expressions and their replacements"
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} is {checks.describe(value)}; use {example}")
    for pattern, new in value.items():
        try:
            re.sub(pattern, new, "")
        except (re.error, TypeError, IndexError) as error:
            raise ValueError(f"{name} has {pattern!r}: {new!r} ({error}); use {example}") from None
    return dict(value)


def _check_flatten(name: str, value: object) -> dict[str, int]:
    example = "a dict of layers and their inputs' channels, such as {'fc1': 32}"
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} is {checks.describe(value)}; use {example}")
    return {path: checks.integer(f"{name}[{path!r}]", n, at_least=1) for path, n in value.items()}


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

    >>> import jaxanalog as ja
    >>> from flax import nnx
    >>> layer = nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0))
    >>> layout = TorchLayout(rename={"^": "head."}, transposed="head.weight")
    >>> {key: array.shape for key, array in ja.nnx.to_torch(layer, layout).items()}
    {'head.weight': (3, 2)}
    """

    rename: Callable[[str], str] | Mapping[str, str] | None = setting(None, _check_rename)
    transposed: tuple[str, ...] = setting((), _check_patterns)
    ignore: tuple[str, ...] = setting((), _check_patterns)
    flatten: Mapping[str, int] | None = setting(None, _check_flatten)
    pack_attention: bool = setting(True, checks.flag)
    check_padding: bool = setting(True, checks.flag)


def renamed(keys: list[str], layout: TorchLayout) -> list[str]:
    """Return the default keys as `layout.rename` changes them."""
    if callable(layout.rename):
        return [str(layout.rename(key)) for key in keys]
    for pattern, new in (layout.rename or {}).items():
        if not any(re.search(pattern, key) for key in keys):
            remedy = checks.suggest(pattern, keys)
            raise ValueError(f"rename has {pattern!r}, which matches no key; {remedy}")
        keys = [re.sub(pattern, new, key) for key in keys]
    return keys


def matches(key: str, patterns: Iterable[str]) -> bool:
    """Return whether a key matches any of the patterns, in which `*` stands for any text."""
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def check_layers(modules: dict[str, Module], layout: TorchLayout) -> None:
    """Refuse what would make a model differ silently from its PyTorch counterpart.

    That is a padding which PyTorch lacks, or a dense layer that may take a flattened image.
    """
    layers = {path: module.geometry for path, module in modules.items() if module.geometry}
    windows = {path: geometry.window for path, geometry in layers.items() if geometry.window}
    lopsided = [named(path) for path, window in windows.items() if _is_lopsided(window)]
    if lopsided and layout.check_padding:
        raise ValueError(
            f"padding is 'SAME', or alike, with a stride in {', '.join(lopsided)}, which shifts the"
            " image against PyTorch's; give the padding as numbers, or set check_padding=False"
        )
    inputs = {path: matrix_shape(layers[path])[0] for path in layers if path not in windows}
    for path, channels in (layout.flatten or {}).items():
        if inputs[checks.choice("a layer in flatten", path, options=list(inputs))] % channels:
            raise ValueError(
                f"flatten[{path!r}] is {channels}; use the image's channels, which divide the"
                f" layer's {inputs[path]} inputs"
            )
    out_channels = {layers[p].shape[-2 if w.is_flipped else -1] for p, w in windows.items()} - {1}
    doubtful = [p for p, n in inputs.items() if any(n > c and n % c == 0 for c in out_channels)]
    if doubtful and layout.flatten is None:
        raise ValueError(
            f"flatten is None, but {', '.join(doubtful)} may take a flattened image, which PyTorch"
            f" orders differently; pass ja.TorchLayout(flatten={{{doubtful[0]!r}: channels}}),"
            " or flatten={} if no layer does"
        )


def _is_lopsided(window: Window) -> bool:
    """Return whether PyTorch's layer cannot pad as this window does, for the usual input sizes."""
    if window.is_transposed:  # PyTorch's `output_padding` only adds at the end.
        return not isinstance(window.padding, str) and any(a > b for a, b in window.padding)
    sizes = zip(window.extent, window.strides, strict=True)
    return window.padding == "SAME" and any(extent > 1 and stride > 1 for extent, stride in sizes)
