"""What would make a model differ silently from its PyTorch counterpart."""

from typing import Any

import numpy as np

from jaxanalog._src.base import checks
from jaxanalog._src.model.programming import named
from jaxanalog._src.model.pytorch.links import Module, n_inputs
from jaxanalog._src.model.pytorch.sources import as_array
from jaxanalog._src.model.pytorch.torch_layout import TorchLayout
from jaxanalog._src.read.layers.window import Window


def _is_lopsided(window: Window) -> bool:
    """Return whether PyTorch's layer cannot pad in this way, for inputs of the usual sizes."""
    if window.is_transposed:  # Its `output_padding` only adds at the end.
        return not isinstance(window.padding, str) and any(a > b for a, b in window.padding)
    sizes = zip(window.extent, window.strides, strict=True)
    return window.padding == "SAME" and any(extent > 1 and stride > 1 for extent, stride in sizes)


def check_layers(modules: dict[str, Module], layout: TorchLayout) -> None:
    """Refuse paddings that differ, and a flatten order that is left open."""
    layers = {path: m.geometry for path, m in modules.items() if m.geometry}
    convs = {path: (g, g.window) for path, g in layers.items() if g.window}
    lopsided = [named(path) for path, (_, window) in convs.items() if _is_lopsided(window)]
    if lopsided and layout.check_padding:
        raise ValueError(
            f"padding is 'SAME', or alike, with a stride in {', '.join(lopsided)}, which shifts the"
            " image against PyTorch's; give the padding as numbers, or set check_padding=False"
        )
    sizes = {path: n_inputs(g) for path, g in layers.items() if path not in convs}
    for path, channels in (layout.flatten or {}).items():
        if sizes[checks.choice("a layer in flatten", path, options=list(sizes))] % channels:
            raise ValueError(
                f"flatten[{path!r}] is {channels}; use the image's channels, which divide the"
                f" layer's {sizes[path]} inputs"
            )
    widths = {g.shape[-2 if window.is_flipped else -1] for g, window in convs.values()} - {1}
    doubtful = [path for path, n in sizes.items() if any(n > c and n % c == 0 for c in widths)]
    if doubtful and layout.flatten is None:
        raise ValueError(
            f"flatten is None, but {', '.join(doubtful)} may take a flattened image, which PyTorch"
            f" orders differently; pass ja.TorchLayout(flatten={{{doubtful[0]!r}: channels}}),"
            " or flatten={} if no layer does"
        )


def checked(given: dict[str, Any], shapes: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Return the entries as arrays, if they are exactly these. Otherwise list every fault."""
    found = {key: tuple(np.shape(given[key])) for key in shapes if key in given}
    faults = {
        "missing": [key for key in shapes if key not in given],
        "extra": [key for key in given if key not in shapes],
        "misshapen": [
            f"{k} {shape}, not {shapes[k]}" for k, shape in found.items() if shape != shapes[k]
        ],
    }
    if any(faults.values()):
        lists = "; ".join(f"{name}: {', '.join(keys)}" for name, keys in faults.items() if keys)
        raise ValueError(
            f"source does not fit the model ({lists}); change the model, or give ja.TorchLayout a"
            " rename, transposed or ignore"
        )
    return {key: as_array(key, given[key]) for key in shapes}
