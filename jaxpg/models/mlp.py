"""The built-in network."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxpg import checks
from jaxpg.distributions import Gaussian
from jaxpg.options import ACTIVATIONS, WEIGHT_INITS


def _uniform(bound: float) -> nn.initializers.Initializer:
    return lambda key, shape, dtype=float: jax.random.uniform(key, shape, dtype, -bound, bound)


def _compressed(x: Array, bases: Array) -> Array:
    logarithm = jnp.log(jnp.maximum(x, 1.0)) / jnp.log(jnp.maximum(bases, 2))
    return jnp.where((bases > 0) & (x > 1), 1 + logarithm, x)


class MLP(nn.Module):
    """A multilayer perceptron on one observation: an array, an integer, or a pytree of them.

    Args:
        outputs: How many numbers it returns: logits, a value, or the mean of a `Gaussian`.
        hidden: The widths of its hidden layers.
        activation: "relu" or "tanh".
        weight_init: "lecun", with a last layer near zero, or PyTorch's "uniform".
        initial_std: If given, it returns a `Gaussian` whose deviation starts here, is learned,
            and is the same in every state.
        categories: Per leaf of the observation, the size of its one-hot encoding, or 0 for none.
        pixels: Per leaf, whether it is divided by 255.
        log_bases: Per leaf, None or a base for each feature. Unless that is 0, a value above 1
            becomes 1 plus its logarithm.
        action_center: The Gaussian's mean is counted from here: one number, or one per output.
        action_scale: Its mean and deviation are in these units.

    Example:
        >>> policy = jaxpg.MLP(outputs=2, hidden=(32,))
        >>> params = policy.init(jax.random.key(0), jnp.zeros(4))
        >>> policy.apply(params, jnp.ones(4)).shape
        (2,)
    """

    outputs: int
    hidden: tuple[int, ...] = (128,)
    activation: str = "relu"
    weight_init: str = "lecun"
    initial_std: float | None = None
    categories: tuple[int, ...] = ()
    pixels: tuple[bool, ...] = ()
    log_bases: tuple[Any, ...] = ()
    action_center: Any = 0.0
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
