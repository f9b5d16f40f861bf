"""The rooms keep to themselves. import-linter checks their order."""

import ast
import sys
from collections import Counter, defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import jaxanalog

OF_NAMED_TUPLES = ("_asdict", "_fields", "_replace")
PACKAGE = Path(jaxanalog.__file__).parent
SOURCE = {
    path.relative_to(PACKAGE / "_src"): ast.parse(path.read_text("utf-8"))
    for path in (PACKAGE / "_src").rglob("*.py")
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in OF_NAMED_TUPLES


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def used_names(tree):
    """Names of other objects' attributes, and imported ones. A subclass may use its base's."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_self(node.value):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg


def test_no_room_reaches_for_the_underscored_names_of_another():
    rooms = defaultdict(set)
    for path, tree in SOURCE.items():
        for name in filter(is_private, defined_names(tree)):
            rooms[name].add(path.parts[0])
    assert len(rooms) > 100
    reached = {
        f"{path}: {name}"
        for path, tree in SOURCE.items()
        for name in used_names(tree)
        if name in rooms and path.parts[0] not in rooms[name]
    }
    assert not reached, "\n".join(sorted(reached))


def test_no_two_source_files_have_one_name():
    counts = Counter(path.name for path in SOURCE if path.name != "__init__.py")
    assert [name for name, count in counts.items() if count > 1] == []


def test_public_modules_only_name_what_they_export():
    for path in PACKAGE.glob("*.py"):
        kinds = ast.FunctionDef | ast.ClassDef
        names = [n.name for n in ast.parse(path.read_text("utf-8")).body if isinstance(n, kinds)]
        assert set(names) <= {"__getattr__"}, path.name


def test_a_dense_forward_pass_runs_six_files_beside_configs_and_base():
    tile, files = jaxanalog.presets.training_tile, set()
    layer = jaxanalog.nnx.AnalogLinear(13, 7, tile=tile, rngs=nnx.Rngs(0))
    jax.clear_caches()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    try:
        jax.eval_shape(lambda layer, x: layer(x), layer, jnp.ones((2, 13)))
    finally:
        sys.setprofile(None)
    ours = [p.relative_to(PACKAGE / "_src") for p in map(Path, files) if PACKAGE in p.parents]
    names = {path.stem for path in ours if path.parts[0] != "base"} - {"io_config", "tile_config"}
    assert names == {"nnx_linear", "geometry", "crossbar", "product", "passes", "periphery"}
