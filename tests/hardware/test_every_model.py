"""What every exported device and memory must do. A new one is found here by its export alone."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contracts import HARDWARE
from support import KEY, assert_close, normal, refused

import jaxanalog as ja
from jaxanalog._src.cli import config_file


def exported(module, base):
    classes = (getattr(module, name) for name in module.__all__)
    return [kind for kind in classes if issubclass(kind, base) and kind is not base]


DEVICES = exported(ja.devices, ja.devices.Device)
MEMORIES = exported(ja.memories, ja.memories.Memory)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Leaky(ja.memories.Memory):
    lifetime: float = 100.0

    def programmed(self, key, target):
        return 0.9 * target

    def drifted(self, key, written, seconds):
        return written.conductance * jnp.exp(-seconds / self.lifetime)


@pytest.mark.parametrize("kind", DEVICES)
def test_a_device_keeps_the_contract(kind):
    type("Copy", (kind,), {})()  # A user's subclass has its methods checked.
    if kind not in map(type, HARDWARE.values()):  # `test_contract.py` runs those, with variations.
        ja.testing.check_device(kind(step=0.02))


@pytest.mark.parametrize("kind", MEMORIES)
def test_a_memory_keeps_the_contract(kind):
    memory = type("Copy", (kind,), {})()  # A user's subclass has its methods checked.
    targets = np.linspace(memory.g_min, memory.g_max, 200, dtype="f")
    first, last = memory.time_range

    @jax.jit
    def conductances(key, seconds):
        program_key, device_key, read_key = jax.random.split(key, 3)
        start = memory.programmed(program_key, jnp.asarray(targets))
        written = ja.memories.Written(start, jnp.asarray(targets), device_key)
        return jnp.stack([start, memory.drifted(read_key, written, seconds)])

    for seconds in (first, min(last, first + 3e8)):
        g = np.asarray(conductances(KEY, np.float32(seconds)))
        assert g.dtype == np.float32
        assert np.isfinite(g).all()
        assert (g >= 0).all()
        assert np.corrcoef(g[0], targets)[0, 1] > 0.5


@pytest.mark.parametrize("kind", DEVICES + MEMORIES)
def test_a_config_file_names_it_and_its_repr_builds_it(kind):
    table = "device" if kind in DEVICES else "memory"
    times = [] if kind in DEVICES else [f"deployment.seconds=[{kind().time_range[0]}]"]
    experiment = config_file.load(None, [f"{table}.kind={kind.__name__}", *times])
    model = experiment.algorithm.device if kind in DEVICES else experiment.memory
    assert model == kind() == eval(repr(model), vars(ja.devices) | vars(ja.memories))
    assert config_file.loads(config_file.dumps(experiment), Path("run.toml")) == experiment


def test_a_users_memory_needs_only_public_methods():
    w = normal(0, 4, 3)
    state = ja.tile.program(KEY, ja.tile.init(KEY, w), Leaky(compensation=None))
    read = ja.tile.forward(KEY, ja.tile.drift(KEY, state, 100.0), np.eye(4, dtype="f"))
    assert_close(read, 0.9 * np.exp(-1) * w)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"programmed": lambda self, target: target}, r"define programmed\(self, key, target\)"),
        ({"programmed": lambda self, key, target: target.sum()}, "Mine.programmed returns"),
        ({"drifted": lambda self, key, written, seconds: written}, "Mine.drifted returns"),
        ({"drifted": lambda self, key, written, seconds: np.log(seconds)}, "use jax.numpy"),
        ({"__annotations__": {"heat": float}, "heat": 1.0}, "is not a dataclass"),
    ],
)
def test_a_wrong_memory_raises_when_built(methods, message):
    with refused(message):
        type("Mine", (Leaky,), methods)()
