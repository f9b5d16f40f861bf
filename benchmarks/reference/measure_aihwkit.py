"""Measure on aihwkit the cases of `more_cases.jsonl` that have no `stats` yet.

Run it in aihwkit's own environment, with `PYTHONPATH=tests/reference`.
"""

import enum
import json
import statistics
from pathlib import Path

import torch
from aihwkit.simulator import configs
from aihwkit.simulator.parameters import inference
from aihwkit.simulator.tiles import AnalogTile
from check import FLOOR, SEEDS, load_cases, measure, tolerance

FILE = Path(__file__).parents[2] / "tests/reference/more_cases.jsonl"


def build(value):
    if isinstance(value, list):
        return [build(item) for item in value]
    if not isinstance(value, dict):
        return value
    made = (getattr(configs, value["class"], None) or getattr(inference, value["class"]))()
    for name, given in value.items():
        if name != "class":
            default = getattr(made, name)
            is_enum = isinstance(default, enum.Enum)
            setattr(made, name, type(default)[given] if is_enum else build(given))
    return made


class Tile:
    def __init__(self, config, n_in, n_out, seed):
        self.tile = AnalogTile(n_out, n_in, build(config))

    def set_weights(self, w):
        self.tile.set_weights(torch.tensor(w.T.copy()))

    def get_weights(self):
        return self.tile.get_weights()[0].numpy().T

    def forward(self, x):
        return self.tile.tile.forward(torch.tensor(x)).numpy()

    def update(self, x, d, lr):
        self.tile.set_learning_rate(lr)
        self.tile.update(torch.tensor(x), torch.tensor(d))
        self.tile.post_update_step()


def stats_of(case):
    stats = {}
    for name, values in measure(Tile, case, range(1000, 1040)).items():
        mean, sd = statistics.mean(values), statistics.stdev(values)
        stat = {"mean": float(f"{mean:.6g}"), "sd": float(f"{sd:.3g}"), "n": len(values)}
        # As in `cases.jsonl`, a statistic too noisy to tell anything is left out.
        if len(values) == 40 and tolerance(stat, len(SEEDS)) <= max(0.25 * abs(mean), 2 * FLOOR):
            stats[name] = stat
    return stats


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = [
        case if "stats" in case else case | {"stats": stats_of(case)} for case in load_cases(FILE)
    ]
    FILE.write_text("".join(f"{json.dumps(case)}\n" for case in cases))
