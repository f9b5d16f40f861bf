"""Profile one read of a programmed 768x3,072 layer on `inference_tile`, with 1,024 rows.

XLA runs independent operations side by side, so their times add up to more than the read's.
"""

import collections
import gzip
import json
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import jaxanalog as ja


def milliseconds(call: Callable[[], jax.Array]) -> float:
    return 1e3 * np.median(timeit.repeat(lambda: call().block_until_ready(), number=1, repeat=8))


def main() -> None:
    key, memory = jax.random.key(0), ja.presets.pcm_memory
    x, w = jax.random.normal(key, (1024, 768)), jax.random.normal(key, (768, 3072))
    tile = ja.inference.calibrate(ja.tile.init(None, w, ja.presets.inference_tile), x)
    chip = ja.inference.drift(tile, seconds=86_400, key=key, memory=memory)
    read = jax.jit(ja.tile.forward)
    print(f"Digital: {milliseconds(lambda: x @ w):.0f} ms")
    print(f"On tiles: {milliseconds(lambda: read(key, chip, x)):.0f} ms")
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            read(key, chip, x).block_until_ready()
        trace = json.loads(gzip.decompress(next(Path(folder).rglob("perfetto*.gz")).read_bytes()))
    times = collections.Counter()
    for event in trace["traceEvents"]:
        if "hlo_op" in event.get("args", {}):
            times[event["name"]] += event.get("dur", 0) / 1e3
    for name, time in times.most_common(12):
        print(f"{time:5.1f} ms  {name}")


if __name__ == "__main__":
    main()
