"""Compile each row's step for an H100, and count its kernels and its waits for the host.

This needs `jax[cuda13]`, and no card. Nothing runs, so it says nothing about speed or results.
A loop whose length depends on the data makes the card wait at each trip, and so does a branch. Both
are counted as often as loops of fixed length repeat them, with one trip for each other loop.
So the count is a lower bound for the default engine, whose loops take a trip for each 256 slots.
"""

import argparse
import collections
import re
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from trainees import flattened, trainee
from workloads import LIGHTNING, WORKLOADS, Workload

from jaxanalog._src.cli import datasets

MOST_WAITS = 10
"""The most loops and branches that depend on the data, in a step with the kernel."""
LAUNCHED = {"fusion", "custom-call", "copy", "sort"}


def counts(program: str) -> collections.Counter:
    """Return the "kernels", the "pulse kernels" and the "waits" of a compiled program's text."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", program, re.M | re.S))

    def within(name: str) -> collections.Counter:
        found = collections.Counter()
        for line in bodies[name].splitlines():
            operation = re.search(r" ([a-z-]+)\(", line.partition(" = ")[2])[1]
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            found["kernels"] += operation in LAUNCHED
            found["pulse kernels"] += operation == "custom-call" and "pallas_call" in line
            found["waits"] += operation == "conditional" or (operation == "while" and not trips)
            if operation in ("while", "conditional", "call"):
                called = re.findall(r"(?:body=|to_apply=|computations?=)(\{[^}]*\}|\S+)", line)
                for inner in re.findall(r"%([\w.-]+)", " ".join(called)):
                    times = int(trips[1]) if trips else 1
                    found.update({event: times * n for event, n in within(inner).items()})
        return found

    return within(re.search(r"^ENTRY %(\S+)", program, re.M)[1])


def compiled(workload: Workload, engine: str | None, card: jax.Device) -> str:
    """Return the text of a row's step, compiled for a card. `engine` is that of all its pulses."""
    images = np.zeros((workload.batch, 28, 28, 1), "float32")
    labels = np.arange(max(workload.batch, 10), dtype="int32") % 10
    overrides = [f"{name}.engine={engine}" for name in trains(workload) if engine]
    step, arrays = flattened(*trainee(workload, datasets.Examples(images, labels), *overrides))
    place = jax.sharding.SingleDeviceSharding(card)
    arguments = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=place),
        (arrays, images, labels[: workload.batch]),
    )
    # Autotuning would need the card.
    return step.lower(*arguments).compile({"xla_gpu_autotune_level": 0}).as_text()


def trains(workload: Workload) -> list[str]:
    """Return the names of the settings of a row's pulse trains."""
    if "HWA" in workload.preset:
        return []
    has_transfers = workload.preset.startswith(("TikiTaka", "TTv2", "AGAD"))
    return ["pulses", "algorithm.transfer_pulses"][: 1 + has_transfers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="compile the rows whose names have this text")
    only = parser.parse_args().only.lower()
    rows = [one for one in WORKLOADS if one.preset != LIGHTNING and only in str(one).lower()]
    if not rows:
        parser.error(f"--only is {only!r}; choose from {'; '.join(map(str, WORKLOADS))}")
    jax.config.update("jax_platforms", "cpu")
    target = Path(__file__).with_name("h100.txtpb").read_text()
    card = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    print(f"jax {jax.__version__}, compiling for {card.devices[0].device_kind}\n")
    print("| Network, batch, preset | Engine | Kernels | Pallas's | Waits, at least | Seconds |")
    print("| --- " * 6 + "|")
    failed = []
    for workload in rows:
        for engine in (None, "kernel")[: 1 + bool(trains(workload))]:
            start = time.perf_counter()
            found = counts(compiled(workload, engine, card.devices[0]))
            print(
                f"| {workload} | {engine or 'default'} | {found['kernels']:,} |"
                f" {found['pulse kernels']:,} | {found['waits']:,} |"
                f" {time.perf_counter() - start:.0f} |",
                flush=True,
            )
        if found["waits"] > MOST_WAITS or (trains(workload) and not found["pulse kernels"]):
            failed.append(str(workload))
    if failed:
        sys.exit(f"Over {MOST_WAITS} waits, or no pulse kernel, in: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
