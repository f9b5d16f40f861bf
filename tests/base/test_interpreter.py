"""The interpreter, with a client that follows weights into control flow and rewrites products."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, normal, refused

from jaxanalog._src.base.jax import jaxprs, taps
from jaxanalog._src.base.jax.interpreter import Dependence, Evaluator, Sources, StandIn, as_arrays
from jaxanalog._src.base.jax.jaxprs import Marker, Program

X = normal(0, 2, 3)
PARAMS = {"a": normal(1, 3, 3), "b": normal(2, 3, 3), "stack": normal(3, 4, 3, 3)}
GAINS = {"a": 2.0, "b": -0.5, "stack": 0.25}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight(StandIn):
    value: jax.Array
    name: str = dataclasses.field(metadata={"static": True})

    def array(self):
        return self.value


class Amplifier(Evaluator):
    """Multiplies each product with a weight by that weight's gain, and counts those that run."""

    def __init__(self):
        carried = dict.fromkeys(["transpose", "reshape", "convert_element_type"], self.follow)
        super().__init__({"dot_general": self.product, **carried}, dict.fromkeys(GAINS, 0))

    def follow(self, eqn, operands):
        if isinstance(weight := operands[0], Weight):
            return [Weight(*jaxprs.bind(eqn, as_arrays(operands)), weight.name)]
        return None

    def product(self, eqn, operands):
        for weight in operands:
            if isinstance(weight, Weight):
                self.state = self.state | {weight.name: self.state[weight.name] + 1}
                return [GAINS[weight.name] * jaxprs.bind(eqn, as_arrays(operands))[0]]
        return None


def amplified(function, params, x):
    program, amplifier = Program.of(jax.make_jaxpr(function)(params, x)), Amplifier()
    weights = [Weight(params[name], name) for name in sorted(params)]
    (y,) = amplifier.run(program, [*weights, x])
    return y, amplifier.state


def layer(w, x):
    return jax.nn.relu(x @ w.T) + 0.1


shared_layer = jax.jit(layer)


@jax.custom_jvp
def custom(w, x):
    return layer(w, x)


custom.defjvp(lambda primals, tangents: jax.jvp(layer, primals, tangents))


def everything(p, x):
    def step(h, scanned):
        w, is_even = scanned
        block = jax.checkpoint(lambda w, h: shared_layer(p["a"], shared_layer(w, h)))
        return lax.cond(is_even, block, lambda w, h: layer(p["b"].T, h), w, h), None

    return lax.scan(step, x, (p["stack"], jnp.array([True, True, False, True])))[0]


def repeated(p, x):
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, layer(p["a"], c[1])), (0, x))[1]


# Each function, and the products that it makes with "a", "b" and "stack".
FUNCTIONS = {
    "data alone": (lambda p, x: x @ x.T @ x, (0, 0, 0)),
    "one jit, two weights": (lambda p, x: shared_layer(p["b"], shared_layer(p["a"], x)), (1, 1, 0)),
    "out of a jit": (lambda p, x: x @ jax.jit(jnp.transpose)(p["b"]), (0, 1, 0)),
    "custom derivative": (lambda p, x: custom(p["a"], x), (1, 0, 0)),
    "carried": (
        lambda p, x: lax.fori_loop(0, 2, lambda i, c: (c[0], layer(*c)), (p["a"], x))[1],
        (2, 0, 0),
    ),
    "while": (repeated, (3, 0, 0)),
    "jit in remat in cond in scan": (everything, (3, 1, 3)),
}


def with_gains(function):
    return lambda params, x: function(jax.tree.map(jnp.multiply, params, GAINS), x)


@pytest.mark.parametrize("case", FUNCTIONS)
def test_weight_products_are_found_and_rewritten(case):
    function, products = FUNCTIONS[case]
    y, counts = jax.jit(amplified, static_argnums=0)(function, PARAMS, X)
    assert_close(y, jax.jit(with_gains(function))(PARAMS, X))
    assert tuple(counts.values()) == products


def test_a_rewritten_function_keeps_its_remat_and_has_a_gradient():
    def loss(params):
        return amplified(everything, params, X)[0].sum()

    equations = jaxprs.all_equations(jax.make_jaxpr(loss)(PARAMS).eqns)
    kinds = {type(jaxprs.nested(eqn)) for eqn in equations}
    assert {jaxprs.Scan, jaxprs.Cond, jaxprs.Remat, jaxprs.CustomDerivative} <= kinds
    expected = jax.jit(jax.grad(lambda params: with_gains(everything)(params, X).sum()))(PARAMS)
    assert_close(jax.jit(jax.grad(loss))(PARAMS), expected)


def test_a_state_cannot_be_carried_into_shard_map():
    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.sharding.PartitionSpec()
    hidden = jax.shard_map(layer, mesh=mesh, in_specs=whole, out_specs=whole)
    with refused("inside shard_map"):
        amplified(lambda p, x: hidden(p["a"], x), PARAMS, X)


def test_dependence_reaches_a_fixed_point_and_includes_what_decides():
    def function(a, b, c, flag):
        shifted = lax.scan(lambda h, _: ((h[1], h[2], h[2] + 1), None), (a, b, c), length=5)[0]
        counted = lax.while_loop(lambda n: n < b, lambda n: n + 1, a)
        return shifted[0], shifted[2], lax.cond(flag, lambda: a, lambda: 0.0), counted

    program = Program.of(jax.make_jaxpr(function)(1.0, 2.0, 3.0, True))
    found = Dependence().run(program, [Sources(name) for name in "abcf"])
    assert ["".join(sorted(sources)) for sources in found] == ["abc", "c", "af", "ab"]


def test_a_marker_is_the_identity_under_every_transformation():
    def function(x):
        return Marker("test")(x, 2 * x, note="text") ** 2

    np.testing.assert_array_equal(function(X), X**2)
    np.testing.assert_array_equal(jax.jit(jax.vmap(function, 1, 1))(X), X**2)
    np.testing.assert_array_equal(jax.grad(lambda x: function(x).sum())(X), 2 * X)


def test_taps_are_recorded_for_each_lane_and_step():
    def function(x):
        return lax.map(jax.vmap(lambda a: a * taps.tap("seen", jnp.float32(1), a)), x)

    def record(sums, name, number, a):
        return sums + jnp.stack([number, a])

    assert_close(taps.folded(record, jnp.zeros(2), function, X), np.float32([X.size, X.sum()]))
