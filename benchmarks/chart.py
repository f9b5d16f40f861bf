"""The benchmark's chart."""

import numpy as np
from matplotlib.figure import Figure
from workloads import Workload


def draw(ratios: dict[Workload, list[float]], title: str, path: str) -> None:
    """Write each row's speed-ups as two bars."""
    figure = Figure(figsize=(8, 1.4 + 0.42 * len(ratios)), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(ratios))
    loops = [("Early in a run", "#0072B2", -0.2), ("Late", "#56B4E9", 0.2)]
    for values, (label, color, shift) in zip(np.transpose([*ratios.values()]), loops, strict=True):
        bars = axes.barh(places + shift, values, 0.4, color=color, label=label)
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    axes.set_yticks(places, list(map(str, ratios)))
    axes.set(xlabel="Speed-up of a training step", title=title)
    axes.invert_yaxis()
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=100)
