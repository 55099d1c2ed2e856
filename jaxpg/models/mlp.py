"""The built-in network."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxpg import checks
from jaxpg.distributions import Gaussian
from jaxpg.models import convolutions
from jaxpg.options import ACTIVATIONS, ENCODERS, WEIGHT_INITS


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
        activation: The name of one of Flax's, such as "relu", "tanh" or "gelu".
        weight_init: "lecun", with a last layer near zero, PyTorch's "uniform", or "orthogonal".
        initial_std: If given, it returns a `Gaussian` whose deviation starts here, is learned,
            and is the same in every state.
        categories: Per leaf of the observation, the size of its one-hot encoding, or 0 for none.
        pixels: Per leaf, whether it is divided by 255.
        log_bases: Per leaf, None or a base for each feature. Unless that is 0, a value above 1
            becomes 1 plus its logarithm.
        action_center: The Gaussian's mean is counted from here: one number, or one per output.
        action_scale: Its mean and deviation are in these units.
        encoder: "cnn" puts convolutions in front of each leaf that is a picture or a grid.
        channels: Of the first convolution. Later ones have twice as many.
        value_head: It returns a pair: its output, and a value.
        output_gain: Of the last layer, if it is orthogonal. Hidden layers have the root of 2.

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
    encoder: str = "mlp"
    channels: int = 16
    value_head: bool = False
    output_gain: float = 0.01  # a small last layer starts a policy near uniform, so it explores

    @nn.nowrap
    def features(self, observation: PyTree) -> Float[Array, " feature"]:
        def encoded(leaf: Any, size: int, is_pixels: bool, bases: Any) -> Array:
            x = (jax.nn.one_hot(leaf, size) if size else jnp.asarray(leaf)).ravel()
            if is_pixels:
                x /= 255
            elif bases is not None:
                x = _compressed(x, jnp.asarray(bases))
            if is_cnn and convolutions.is_picture(shape := jnp.shape(leaf)):
                return self._convolved(x.reshape(*shape[:2], -1)).ravel()
            return x

        is_cnn = checks.choice("encoder", self.encoder, ENCODERS) == "cnn"
        leaves = jax.tree.leaves(observation)
        kinds = (x or [None] * len(leaves) for x in (self.categories, self.pixels, self.log_bases))
        parts = [encoded(*leaf) for leaf in zip(leaves, *kinds, strict=True)]
        return jnp.concatenate(parts, dtype=jnp.result_type(*parts, jnp.float32))

    @nn.nowrap
    def _initializers(self, inputs: int, last_gain: float | None = None) -> dict[str, Any]:
        """For a layer with so many inputs to each unit. Only a last layer has a `last_gain`."""
        kind = checks.choice("weight_init", self.weight_init, WEIGHT_INITS)
        if kind == "uniform":
            return dict.fromkeys(("kernel_init", "bias_init"), _uniform(inputs**-0.5))
        if kind == "orthogonal":
            gain = math.sqrt(2) if last_gain is None else last_gain
            return {"kernel_init": nn.initializers.orthogonal(gain)}
        return {} if last_gain is None else {"kernel_init": nn.initializers.normal(0.01)}

    @nn.nowrap
    def _activate(self, x: Array) -> Array:
        return getattr(nn, checks.choice("activation", self.activation, ACTIVATIONS))(x)

    @nn.nowrap
    def _convolved(self, x: Float[Array, "height width channel"]) -> Array:
        for layer in convolutions.layers(x.shape[:2], self.channels):
            inputs = math.prod(layer["kernel_size"]) * x.shape[-1]
            x = self._activate(nn.Conv(**layer, **self._initializers(inputs))(x))
        return x

    @nn.nowrap
    def _trunk(self, observation: PyTree, widths: tuple[int, ...]) -> Array:
        x = self.features(observation)
        for width in widths:
            x = self._activate(nn.Dense(width, **self._initializers(len(x)))(x))
        return x

    @nn.nowrap
    def _heads(self, x: Array) -> Any:
        output: Any = nn.Dense(self.outputs, **self._initializers(len(x), self.output_gain))(x)
        if self.initial_std is not None:
            start = jnp.log(self.initial_std)
            log_std = self.param("log_std", lambda _: jnp.full(self.outputs, start, jnp.float32))
            output = self.in_action_units(output, log_std)
        if not self.value_head:
            return output
        return output, nn.Dense(1, name="value", **self._initializers(len(x), 1.0))(x)

    @nn.compact
    def __call__(self, observation: PyTree) -> Any:
        return self._heads(self._trunk(observation, self.hidden))

    @nn.nowrap
    def in_action_units(self, mean: Array, log_std: Array) -> Gaussian:
        center, scale = (
            jnp.asarray(x, mean.dtype) for x in (self.action_center, self.action_scale)
        )
        return Gaussian(center + scale * mean, log_std + jnp.log(scale).astype(log_std.dtype))
