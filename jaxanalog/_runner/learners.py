"""A network of either Flax API, with its optimizer, behind one interface."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from jax import Array

import jaxanalog as ja
from jaxanalog.nnx._crossbars import copied
from jaxanalog.optim._state import is_pulsed


def _loss(logits: Any, labels: Array) -> Array:
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _settled(params: Any, opt_state: Any) -> Any:
    return ja.optim.settle(params, opt_state) if is_pulsed(opt_state) else params


def train_step(model: Any, optimizer: nnx.Optimizer, images: Array, labels: Array) -> Array:
    """Take one step, and return the loss before it. Without analog layers this is plain Flax."""
    loss, grads = ja.nnx.value_and_grad(lambda model: _loss(model(images), labels))(model)
    optimizer.update(model, grads)
    return loss


class NnxNetwork:
    """An NNX module. `state` is what `ja.inference` and `ja.sweep` take."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def converted(self, tile: ja.TileConfig, rules: Any, key: Array) -> "NnxNetwork":
        """Return it on tiles."""
        return NnxNetwork(ja.nnx.convert(self.state, tile, rngs=nnx.Rngs(key), rules=rules))

    def evaluating(self) -> "NnxNetwork":
        """Return it in evaluation mode."""
        model = nnx.clone(self.state)
        model.eval()
        return NnxNetwork(model)

    def logits(self, state: Any, *key_and_images: Array) -> Array:
        """Evaluate a state that is in evaluation mode. It has its own streams, and needs no key."""
        return nnx.clone(state)(key_and_images[-1])

    def with_optimizer(self, tx: optax.GradientTransformation) -> tuple[Any, nnx.Optimizer]:
        """Return a copy of the model in training mode, and its optimizer."""
        model = copied(self.state)
        model.train()
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        return _settled(model, optimizer.opt_state), optimizer

    def learner(self, tx: optax.GradientTransformation, key: Array) -> "Learner":
        """Return it ready to be trained."""
        graph, start = nnx.split(self.with_optimizer(tx))

        def step(state: Any, images: Array, labels: Array) -> tuple[Any, Array]:
            objects = nnx.merge(graph, state, copy=True)
            loss = train_step(*objects, images, labels)
            return nnx.state(objects), loss

        def predict(state: Any, images: Array) -> tuple[Any, Array]:
            objects = nnx.merge(graph, state, copy=True)
            objects[0].eval()
            logits = objects[0](images)
            return nnx.state(objects), logits

        return Learner(start, step, predict, lambda state: NnxNetwork(nnx.merge(graph, state)[0]))


class LinenNetwork:
    """A Linen module, with its variables as `state`, and an example of its inputs."""

    def __init__(self, module: linen.Module, state: Any, example: Any) -> None:
        self._module, self.state, self._example = module, state, example

    @classmethod
    def of(cls, module: linen.Module, key: Array, example: Any) -> "LinenNetwork":
        """Return it initialised."""
        return cls(module, module.init(key, example, **_mode(module, False)), example)

    def converted(self, tile: ja.TileConfig, rules: Any, key: Array) -> "LinenNetwork":
        """Return it on tiles."""
        options = {"rules": rules, "key": key, **_mode(self._module, False)}
        module, state = ja.linen.convert(self._module, tile, self.state, self._example, **options)
        return LinenNetwork(module, state, self._example)

    def evaluating(self) -> "LinenNetwork":
        """Each call says its mode."""
        return self

    def logits(self, state: Any, *key_and_images: Array) -> Any:
        """Evaluate a state, with a key for its noise if it has any."""
        *keys, images = key_and_images
        rngs = {"noise": keys[0]} if keys else {}
        return self._module.apply(state, images, rngs=rngs, **_mode(self._module, False))

    def learner(self, tx: optax.GradientTransformation, key: Array) -> "Learner":
        """Return it ready to be trained."""
        module, variables = self._module, jax.tree.map(jnp.copy, dict(self.state))
        opt_state = tx.init(variables["params"])
        variables["params"] = _settled(variables["params"], opt_state)

        def step(state: Any, images: Array, labels: Array) -> tuple[Any, Array]:
            variables, opt_state, key = state
            key, *keys = jax.random.split(key, 4)
            options = {"mutable": list(variables), **_mode(module, True)}
            options["rngs"] = dict(zip(("noise", "weight_noise", "dropout"), keys, strict=True))

            def loss_of(params: Any) -> tuple[Array, Any]:
                logits, new = module.apply(variables | {"params": params}, images, **options)
                return _loss(logits, labels), dict(new)

            (loss, new), grads = ja.value_and_grad(loss_of, has_aux=True)(variables["params"])
            updates, opt_state = tx.update(grads, opt_state, new["params"])
            new["params"] = optax.apply_updates(new["params"], updates)
            return (new, opt_state, key), loss

        def predict(state: Any, images: Array) -> tuple[Any, Array]:
            key, own = jax.random.split(state[2])
            return (*state[:2], key), self.logits(state[0], own, images)

        def network(state: Any) -> LinenNetwork:
            return LinenNetwork(module, state[0], self._example)

        return Learner((variables, opt_state, jnp.copy(key)), step, predict, network)


def _mode(module: linen.Module, is_training: bool) -> dict[str, Any]:
    """Return the keywords that tell a module whether it is being trained, if it takes any."""
    flags = {"train": is_training, "training": is_training, "deterministic": not is_training}
    return {k: v for k, v in flags.items() if k in inspect.signature(module.__call__).parameters}


AnyNetwork = NnxNetwork | LinenNetwork


class Learner:
    """A model and its optimizer, kept as a flat list of arrays that each call donates.

    `nnx.jit` would walk both objects in Python at every step.
    """

    def __init__(
        self,
        state: Any,
        step: Callable[..., Any],
        predict: Callable[..., Any],
        network: Callable[[Any], AnyNetwork],
    ) -> None:
        self._arrays, self._structure = jax.tree.flatten(state)
        self.step, self.predict, self._network = (
            self._compile(step),
            self._compile(predict),
            network,
        )

    def _compile(self, function: Callable[..., Any]) -> Callable[..., Array]:
        @jax.jit(donate_argnums=0)
        def pure(arrays: list[Array], *batch: Array) -> tuple[list[Array], Array]:
            state, result = function(jax.tree.unflatten(self._structure, arrays), *batch)
            if len(new := jax.tree.leaves(state)) != len(arrays):
                raise ValueError(
                    "model.factory's module gains variables as it runs; make them first"
                )
            return new, result

        def call(*batch: Any) -> Array:
            self._arrays, result = pure(self._arrays, *batch)
            return result

        return call

    @property
    def network(self) -> AnyNetwork:
        """The network as it is now."""
        return self._network(jax.tree.unflatten(self._structure, self._arrays))
