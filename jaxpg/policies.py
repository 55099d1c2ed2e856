"""The built-in network, and the one way in which any policy or critic is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxpg import checks
from jaxpg.compute import thin
from jaxpg.distributions import Categorical, Distribution, Gaussian
from jaxpg.options import ACTIVATIONS, WEIGHT_INITS


class Network(Protocol):
    """What the stages need of a policy or critic. Every Linen module has it."""

    def apply(self, params: Any, observation: Any, /) -> Any: ...


def _uniform(bound: float) -> nn.initializers.Initializer:
    return lambda key, shape, dtype=float: jax.random.uniform(key, shape, dtype, -bound, bound)


def _compressed(x: Array, bases: Array) -> Array:
    """Each feature above 1 becomes 1 plus its logarithm, unless its base is 0."""
    logarithm = jnp.log(jnp.maximum(x, 1.0)) / jnp.log(jnp.maximum(bases, 2))
    return jnp.where((bases > 0) & (x > 1), 1 + logarithm, x)


class MLP(nn.Module):
    """A multilayer perceptron on one observation: an array, an integer, or a pytree of them.

    It returns `outputs` numbers. With `initial_std`, they are the mean of a `Gaussian` whose
    deviation is learned, and is the same in every state. The weights and `initial_std` are then
    in units of `action_scale`, counted from `action_center`.
    """

    outputs: int
    hidden: tuple[int, ...] = (128,)
    activation: str = "relu"
    weight_init: str = "lecun"
    initial_std: float | None = None
    categories: tuple[int, ...] = ()  # per observation leaf: its one-hot size, or 0 for none
    pixels: tuple[bool, ...] = ()  # per observation leaf: whether it is divided by 255
    log_bases: tuple[Any, ...] = ()  # per observation leaf: None, or `_compressed`'s bases
    action_center: Any = 0.0  # one number, or one per output
    action_scale: Any = 1.0

    @nn.nowrap
    def features(self, observation: PyTree) -> Float[Array, " feature"]:
        def encoded(leaf: Any, size: int, is_pixels: bool, bases: Any) -> Array:
            x = (jax.nn.one_hot(leaf, size) if size else jnp.asarray(leaf)).ravel()
            if is_pixels:
                return x / 255
            return x if bases is None else _compressed(x, jnp.asarray(bases))

        leaves = jax.tree.leaves(observation)
        kinds = (x or [None] * len(leaves) for x in (self.categories, self.pixels, self.log_bases))
        parts = [encoded(*leaf) for leaf in zip(leaves, *kinds, strict=True)]
        return jnp.concatenate(parts, dtype=jnp.result_type(*parts, jnp.float32))

    @nn.nowrap
    def _dense(self, inputs: Array, width: int, kernel_init: nn.initializers.Initializer) -> Array:
        if checks.choice("weight_init", self.weight_init, WEIGHT_INITS) == "uniform":
            uniform = _uniform(len(inputs) ** -0.5)
            return nn.Dense(width, kernel_init=uniform, bias_init=uniform)(inputs)
        return nn.Dense(width, kernel_init=kernel_init)(inputs)

    @nn.compact
    def __call__(self, observation: PyTree) -> Array | Gaussian:
        x = self.features(observation)
        activation = getattr(nn, checks.choice("activation", self.activation, ACTIVATIONS))
        for width in self.hidden:
            x = activation(self._dense(x, width, nn.initializers.lecun_normal()))
        # A small last layer starts the policy near uniform, so that it explores.
        x = self._dense(x, self.outputs, nn.initializers.normal(0.01))
        if self.initial_std is None:
            return x
        start = jnp.log(self.initial_std)
        log_std = self.param("log_std", lambda _: jnp.full(x.shape, start, jnp.float32))
        return self.in_action_units(x, log_std)

    @nn.nowrap
    def in_action_units(self, mean: Array, log_std: Array) -> Gaussian:
        center, scale = (
            jnp.asarray(x, mean.dtype) for x in (self.action_center, self.action_scale)
        )
        return Gaussian(center + scale * mean, log_std + jnp.log(scale).astype(log_std.dtype))


@dataclass(frozen=True, eq=False)
class Preprocessed:
    """A network that sees each observation through `preprocess`."""

    network: Network
    preprocess: Callable[[PyTree], PyTree]

    def apply(self, params: PyTree, observation: PyTree) -> Any:
        return self.network.apply(params, self.preprocess(observation))


def distribution(policy: Network, params: PyTree, observation: PyTree) -> Distribution:
    """The policy's distribution for one observation."""
    output = thin.with_thin_layers(policy.apply, params, observation)
    if isinstance(output, Gaussian):
        # An NNX module may hand over a parameter still in its box.
        mean, log_std = (jax.tree.leaves(part)[0] for part in (output.mean, output.log_std))
        # Stacked over time and environments, a scalar would broadcast against the wrong axes.
        return output.replace(mean=mean, log_std=jnp.atleast_1d(log_std))
    return output if isinstance(output, Categorical) else Categorical(output)


def value(critic: Network, params: PyTree, observation: PyTree) -> Float[Array, ""]:
    """The critic's estimate for one observation."""
    output = thin.with_thin_layers(critic.apply, params, observation)
    if getattr(output, "shape", None) not in ((), (1,)):
        found = getattr(output, "shape", type(output).__name__)
        raise ValueError(f"critic must return one number, of shape () or (1,), not {found}")
    return output.reshape(())
