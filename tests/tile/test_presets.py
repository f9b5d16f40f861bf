import copy
import dataclasses
import pickle
import pydoc

import pytest
from IPython.lib.pretty import pretty
from support import refused

import jaxanalog as ja
from jaxanalog._src.tile import presets


def test_every_preset_is_exported():
    assert sorted(presets.__all__) == ja.presets.__all__


@pytest.mark.parametrize("name", ja.presets.__all__)
def test_help_gives_a_presets_source_and_units(name):
    text, shown = presets.description(name), pydoc.render_doc(getattr(ja.presets, name))
    assert all(line in shown for line in text.splitlines())
    assert "Source" in text
    assert "units" in text or "microsiemens" in text
    assert text != type(getattr(ja.presets, name)).__doc__


@pytest.mark.parametrize("name", ja.presets.__all__)
def test_a_copy_has_the_fields_and_no_description(name):
    preset = getattr(ja.presets, name)
    for other in (preset.replace(), copy.copy(preset), pickle.loads(pickle.dumps(preset))):
        assert (other, hash(other), repr(other)) == (preset, hash(preset), repr(preset))
        assert vars(other).keys() == {field.name for field in dataclasses.fields(preset)}
        assert other.__doc__ == type(preset).__doc__


def test_a_memory_prints_the_numbers_of_its_model():
    memory = ja.presets.pcm_memory
    for text in (repr(memory), pretty(memory)):
        assert all(part in text for part in ("g_max=25.0", "onset=20.0", "compensation='global'"))
        assert "stuck" not in text
        assert "scale" not in text
    changed = memory.replace(compensation=None, drift_scale=2, stuck_low=0.1)
    assert eval(repr(changed), vars(ja.memories)) == changed


def test_only_a_preset_has_a_description():
    with refused("did you mean 'ecram'"):
        presets.description("ecrma")
