"""A checkpoint knows a user's functions and classes by their values, and a matrix by its type."""

import dataclasses
import functools
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KEY, assert_close, normal, refused

import jaxanalog as ja
from jaxanalog._src.base.frozen_config import Config
from jaxanalog._src.storage.checkpoint import function_probes, own_code
from jaxanalog.checkpoint import load, save

W, CALLS = normal(0, 2, 3) / 4, itertools.count()


def defined(source, gain, name="f", module="lab"):
    """Return what a user's module defines, as it would after an edit of its `GAIN`."""
    scope = {"__name__": module, "ja": ja, "jax": jax, "jnp": jnp}
    exec(source.replace("GAIN", str(gain)), scope)
    return scope[name]


def converting(adc, backward=None, w=W):
    ios = {"forward": ja.IO(adc_function=adc), "backward": ja.IO(adc_function=backward)}
    return ja.tile.init(None, w, ja.TileConfig(**ios))


def _closure(gain):
    return lambda key, x: gain * x


@dataclasses.dataclass(frozen=True)
class _Gain:
    gain: float

    def __call__(self, key, x):
        return self.gain * x


@pytest.mark.parametrize(
    "make",
    [
        _closure,
        _Gain,
        lambda gain: _closure(jnp.array(gain)),
        lambda gain: _Gain(gain).__call__,
        lambda gain: functools.partial(lambda key, x, f: f(key, x), f=_closure(gain)),
        functools.partial(defined, "f = lambda key, x: GAIN * x"),
        functools.partial(defined, "gain = GAIN\ndef f(key, x): return gain * x"),
    ],
)
def test_functions_of_one_name_are_told_apart(make, tmp_path):
    def tile(forward, backward):
        return converting(make(forward), make(backward))

    assert load(save(tmp_path, tile(2, 3)), tile(2, 3)).step == 0
    with refused("tile.forward.adc_function .* in the checkpoint, and another of that name here"):
        load(tmp_path, tile(3, 2))
    config = load(tmp_path, tile(3, 2), hardware="saved").model.config
    assert [io.adc_function(KEY, 1) for io in (config.forward, config.backward)] == [2, 3]


def test_a_changed_function_needs_a_choice_and_a_moved_one_does_not(tmp_path):
    source = "def f(key, y): return GAIN * y"
    save(tmp_path, converting(defined(source, 2)))
    moved, changed = (
        converting(defined(source, gain, module=module), w=0 * W)
        for gain, module in [(2, "__main__"), (2.001, "lab")]
    )
    assert_close(load(tmp_path, moved).model.weights, W)
    with refused("adc_function 'lab:f' in the checkpoint, which gave other values .*'own'"):
        load(tmp_path, changed)
    own = load(tmp_path, changed, hardware="own").model
    assert_close(ja.tile.forward(KEY, own, jnp.eye(2)), 2.001 * W)
    with refused("which gave other values .* pass custom={'lab:f': f}"):
        load(tmp_path, changed, hardware="saved", custom={"lab:f": defined(source, 3)})
    saved = load(tmp_path, changed, hardware="saved", custom={"lab:f": defined(source, 2)}).model
    assert_close(ja.tile.forward(KEY, saved, jnp.eye(2)), 2 * W)


DEVICE = """
class f(ja.devices.Device):
    def parameters(self, key, shape): return {{"size": {} * jax.random.uniform(key, shape)}}
    def hidden_states(self): return {{"age": 0.0}}
    def response(self, w, own): return own["step_up"] / (1 + own["age"] / {}e6), -own["step_down"]
    def advance(self, w, own, is_up): return {{"age": own["age"] + {}}}
    def noise(self, w, own, step, is_up): return {} * step
"""
PAIR = "ja.memories.CustomMapping(to_conductances=lambda w: {}, to_weights=lambda g: {})"
CONFIGS = {
    "dac_function": "ja.IO(dac_function=lambda key, x: jnp.round(x * 2**GAIN * 64) / 2**GAIN / 64)",
    "noise": "ja.IO(adc_function=lambda key, y: y + GAIN / 1e3 * jax.random.normal(key, y.shape))",
    "columns": "ja.IO(adc_function=lambda key, y: y * jnp.array([1, GAIN, 1]))",
    "curve": "ja.Wires(curve=lambda v: v + GAIN * v**3)",
    "compensation": "ja.memories.PCM(compensation=lambda a, b: (a.std() / b.std()) ** GAIN)",
    "program": "ja.memories.CustomMemory(program=lambda key, g: g + GAIN / 100)",
    "drift": "ja.memories.CustomMemory(drift=lambda k, w, t: w.conductance * t ** (-GAIN / 100))",
    "to_conductances": PAIR.format("jnp.stack([GAIN + w, GAIN + 0 * w])", "g[0] - g[1]"),
    "to_weights": PAIR.format("jnp.stack([1 + w] * 3)", "jnp.eye(3)[GAIN] @ g.swapaxes(0, 1) - 1"),
}
SOURCES = {name: f"config = {source}" for name, source in CONFIGS.items()} | {
    method: DEVICE.format(*np.where(np.arange(4) == i, "GAIN", "1")) + "config = f(cycle_noise=1)"
    for i, method in enumerate(["parameters", "response", "advance", "device_noise"])
}
SOURCES["memory"] = """
class f(ja.memories.CustomMemory):
    def programmed(self, key, target): return target + GAIN
config = f()
"""


def values_of(name, gain):
    return own_code.probes_of({"config": defined(SOURCES[name], gain, "config")})


@pytest.mark.parametrize("name", SOURCES)
def test_code_gives_its_stored_values_on_any_version_until_it_is_edited(name):
    stored = json.loads((Path(__file__).parents[1] / "formats/1/probes.json").read_text())[name]
    same, edited = values_of(name, 1), values_of(name, 2)
    assert all(function_probes.agree(stored[path], same[path]) for path in same)
    assert sum(not function_probes.agree(stored[path], edited[path]) for path in same) == 1


def test_every_field_that_takes_a_function_has_probes():
    def kinds(base):
        return [kind for sub in base.__subclasses__() for kind in (sub, *kinds(sub))]

    ours = (kind for kind in kinds(Config) if kind.__module__.startswith("jaxanalog."))
    fields = itertools.chain.from_iterable(map(dataclasses.fields, ours))
    names = {field.name for field in fields if "Callable" in str(field.type)}
    assert names - {"rename"} == function_probes.FIELDS.keys()


def test_an_edited_device_class_needs_a_choice(tmp_path):
    def tile(gain, w=0 * W):
        return ja.tile.init(KEY, w, device=defined(SOURCES["response"], gain, "config"))

    save(tmp_path, saved := tile(1, W))
    assert_close(load(tmp_path, tile(1)).model.weights, W)
    with refused("algorithm.device.kind 'lab:f' in the checkpoint, which gave other values"):
        load(tmp_path, tile(2))
    with refused("which gave other values .* pass custom="):
        load(tmp_path, tile(2), hardware="saved")
    assert_close(load(tmp_path, tile(2), hardware="own").model.weights, W)
    custom = {"lab:f": type(saved.device)}
    assert load(tmp_path, tile(2), hardware="saved", custom=custom).model.device == saved.device


def test_a_chips_weights_load_without_the_code_of_its_memory(tmp_path):
    plain = ja.tile.init(None, 0 * W)
    memory = defined(SOURCES["program"], 1, "config")
    save(tmp_path, ja.tile.program(KEY, plain.with_weights(W), memory))
    with refused("memory.program is 'lab:<lambda>' in the checkpoint, which the arguments lack"):
        load(tmp_path, plain, hardware="saved")
    own = load(tmp_path, plain, hardware="own").model
    assert_close(ja.tile.forward(None, own, jnp.eye(2)), W)


@pytest.mark.parametrize(
    "adc",
    [
        lambda key, y: y.reshape(-1, 3).reshape(y.shape),
        lambda key, y: y + next(CALLS),
    ],
    ids=["one_shape", "with_state"],
)
def test_a_function_without_repeatable_values_is_vouched_for(adc, tmp_path):
    save(tmp_path, tile := converting(adc))
    with refused("which gave no repeatable values to know it by; pass hardware="):
        load(tmp_path, tile)
    assert load(tmp_path, tile, custom={f"{__name__}:<lambda>": adc}).model.config == tile.config


@pytest.mark.parametrize("is_complex", [True, False])
def test_a_complex_matrix_is_told_from_the_real_one_on_its_tiles(is_complex, tmp_path):
    matrices = ja.AnalogMatrix([[0, -1], [1, 0]]), ja.AnalogMatrix([[1j]])
    saved, other = matrices[is_complex], matrices[not is_complex]
    save(tmp_path, {"a": saved})
    for target in ({"a": saved}, jax.eval_shape(lambda: {"a": saved})):
        assert_close(load(tmp_path, target).model["a"].values, saved.values)
    with refused(f"model/a is a {'complex' if is_complex else 'real'} matrix in the checkpoint"):
        load(tmp_path, {"a": other}, hardware="own")
