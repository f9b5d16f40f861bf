"""Every method, in both APIs, under each way of mapping, on 2 and 8 simulated devices.

    PYTHONPATH=tests/helpers python benchmarks/validation/data_parallel.py [nnx | linen]

The replicas must stay identical to the bit, and learn as one device does with the same batches:
the mean final loss over the seeds must agree within five standard errors. Without read noise
they must take the very steps that it takes.
"""

import itertools
import sys

import jax

jax.config.update("jax_num_cpu_devices", 8)

import numpy as np  # noqa: E402
import trainers  # noqa: E402
from support import assert_close  # noqa: E402

import jaxanalog as ja  # noqa: E402

SEEDS, STEPS = 8, 60


def final_losses(starts, step, way=None, count=1):
    found = []
    for start in starts:
        state, losses = trainers.trained(step, trainers.replicated(way, count, start), STEPS)
        first, *others = trainers.replicas(way, state)
        assert len(others) == count - 1
        for other in others:
            trainers.assert_same_bits(other, first)
        found.append((losses[0], losses[-10:].mean()))
    start, end = np.array(found).T
    assert end.mean() < 0.75 * start.mean(), (start, end)
    return end


def check(api, method):
    trainer = trainers.Trainer(api, method)

    starts = []
    for key in map(jax.random.key, range(SEEDS)):
        starts.append(
            trainers.Trainer(api, method, tx=trainers.optimizer(method, key=key)).start(key)
        )
        if api == "nnx":  # An update holds no key, so one compiled step serves every seed.
            starts[-1][1].tx = trainer.tx
    alone, scores = final_losses(starts, jax.jit(trainer.step)), []
    for way, count in itertools.product(trainers.WAYS, (2, 8)):
        split = final_losses(starts, trainers.mapped(way, count, trainer.step), way, count)
        error = np.sqrt((split.var(ddof=1) + alone.var(ddof=1)) / SEEDS)
        scores.append(abs(split.mean() - alone.mean()) / error)
        assert scores[-1] < 5, (way, count, split, alone)
    print(
        f"{method} in {api}: identical; loss {alone.mean():.4f}, "
        f"off by at most {max(scores):.1f} standard errors",
        flush=True,
    )
    jax.clear_caches()


def check_quiet(api, method):
    trainer = trainers.Trainer(api, method, ja.TileConfig())
    alone, _ = trainers.trained(jax.jit(trainer.step), trainer.start(), 3)
    for way, count in [("pmap", 2), ("shard_map", 8)]:
        start = trainers.replicated(way, count, trainer.start())
        state, _ = trainers.trained(trainers.mapped(way, count, trainer.step), start, 3)
        assert_close(list(trainers.replicas(way, state)[0]), trainers.arrays(alone))
    print(f"{method} in {api}: without read noise, the steps of one device", flush=True)


if __name__ == "__main__":
    for case in itertools.product(sys.argv[1:] or ("nnx", "linen"), trainers.METHODS):
        check_quiet(*case)
        check(*case)
