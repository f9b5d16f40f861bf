"""Measure a sweep's peak memory for some chips and for ten times as many, in new processes."""

import resource
import subprocess
import sys

CHIPS = (16, 160)


def peak(chips: int) -> float:
    """Sweep a 1024x1024 layer on PCM, and return the process's peak resident memory in MiB."""
    import jax

    import jaxanalog as ja

    key = jax.random.key(0)
    tile = ja.tile.init(None, jax.random.normal(key, (1024, 1024)), ja.presets.inference_tile)
    options = {"chips": chips, "seconds": 3600, "data": tile.weights[:64], "progress": False}
    memory = ja.presets.pcm_memory
    ja.sweep(
        lambda chip, key, x: ja.tile.forward(key, chip, x).std(), tile, memory, key=key, **options
    )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    for chips in () if sys.argv[1:] else CHIPS:
        subprocess.run([sys.executable, __file__, str(chips)], check=True)
    for chips in sys.argv[1:]:
        print(f"{chips} chips: {peak(int(chips)):.0f} MiB")
