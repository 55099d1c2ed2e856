"""The closed form of a small policy with one hidden ReLU layer.

With x the features (and a 1), d the cotangent of the outputs, and g the 0/1 gate of each hidden
unit, every parameter's gradient follows from the sum over samples of d * x * g. No activation
is stored, and the outputs that the rollout computed are not computed again.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxpg.compute import hardware, native, thin
from jaxpg.distributions import Categorical, Distribution, Gaussian
from jaxpg.policies import MLP, Network, Preprocessed

# The work per sample grows with outputs * (features + 1); past this, autodiff is as fast.
_MOST_MOMENTS = 32
_CPU_GATES = 2**16  # computed at a time, so that they stay in cache

Moments = Float[Array, "output feature+1 hidden"]


class Shallow(struct.PyTreeNode):
    """An MLP's weights, packed. Discrete outputs are logits less the first, which saves one."""

    inner: Float[Array, "feature+1 hidden"]  # the last row is the bias
    outer: Float[Array, "hidden output"]
    bias: Float[Array, " output"]
    log_std: Float[Array, " output"] | None

    @classmethod
    def pack(cls, policy: Network, params: PyTree) -> "Shallow":
        layers = params["params"]
        first, last = layers["Dense_0"], layers["Dense_1"]
        inner = jnp.concatenate([first["kernel"], first["bias"][None]])
        outer, bias = last["kernel"], last["bias"]
        if "log_std" in layers:
            mlp = _unwrapped(policy)
            at_zero = mlp.in_action_units(bias, layers["log_std"])
            outer = outer * jnp.asarray(mlp.action_scale, outer.dtype)
            return cls(inner, outer, at_zero.mean, at_zero.log_std)
        return cls(inner, outer[:, 1:] - outer[:, :1], bias[1:] - bias[0], None)

    def outputs(self, features: Float[Array, " feature"]) -> Float[Array, " output"]:
        return (
            thin.to_few(jnp.maximum(_before_relu(self.inner, features), 0), self.outer) + self.bias
        )

    def distribution(self, outputs: Float[Array, "*batch output"]) -> Distribution:
        if self.log_std is not None:
            return Gaussian(outputs, self.log_std)
        return Categorical(jnp.concatenate([jnp.zeros_like(outputs[..., :1]), outputs], -1))

    def recall(self, features: Array, played: Distribution) -> Float[Array, " output"]:
        """`outputs(features)`, read back from the distribution that these weights played."""
        if isinstance(played, Gaussian):
            return _known_outputs(self, features, played.mean)
        return _known_outputs(self, features, played.logits[1:] - played.logits[0])

    def gradient(self, moments: Moments, bias: Array, log_std: Array | None) -> "Shallow":
        inner = (moments * self.outer.T[:, None]).sum(0)
        return Shallow(inner, (moments * self.inner).sum(1).T, bias, log_std)


@jax.custom_jvp
def _known_outputs(network: Shallow, features: Array, known: Array) -> Array:
    return known


@_known_outputs.defjvp
def _known_outputs_jvp(primals: Any, tangents: Any) -> Any:
    # To a meta-gradient, the outputs still depend on the weights.
    return jax.jvp(Shallow.outputs, primals[:2], tangents[:2])


def _before_relu(inner: Array, features: Array) -> Array:
    return thin.from_few(features, inner[:-1]) + inner[-1]


def _unwrapped(policy: Network) -> Any:
    return policy.network if isinstance(policy, Preprocessed) else policy


def obstacle(policy: Network, params: PyTree) -> str | None:
    """Why the closed form does not apply to this policy, or None if it does."""
    mlp = _unwrapped(policy)
    if type(mlp) is not MLP:
        return "the policy is not the built-in MLP"
    if len(mlp.hidden) != 1 or mlp.activation != "relu":
        return "the policy does not have exactly one hidden layer of ReLU units"
    inputs = params["params"]["Dense_0"]["kernel"].shape[0]
    outputs = mlp.outputs - (mlp.initial_std is None)
    if not 0 < outputs * (inputs + 1) <= _MOST_MOMENTS:
        return f"the policy's {inputs} inputs and {mlp.outputs} outputs are outside the small range"
    return None


def features(policy: Any) -> Callable[[PyTree], Float[Array, " feature"]]:
    """The function from an observation to the first layer's inputs."""
    if isinstance(policy, Preprocessed):
        return lambda observation: features(policy.network)(policy.preprocess(observation))
    return policy.features


def moment_terms(features: Iterable[Array], cotangents: Iterable[Array]) -> list[Array]:
    """What each gate is multiplied by: every cotangent times every feature, and times one."""
    return [term for d in cotangents for term in (*(d * x for x in features), d)]


def gated_moments(
    inner: Float[Array, "feature+1 hidden"],
    features: Float[Array, "sample feature"],
    cotangents: Float[Array, "sample output"],
) -> Moments:
    def factors(features: Array, cotangents: Array) -> tuple[Array, Array]:
        """The terms and gates of a chunk whose samples lie along the last axis."""
        gates = jax.vmap(_before_relu, (None, 1))(inner, features) > 0
        return jnp.stack(moment_terms(features, cotangents)), gates.astype(features.dtype)

    shape = (cotangents.shape[1], *inner.shape)
    if not hardware.on_cpu():
        terms, gates = factors(features.T, cotangents.T)
        return jnp.stack([(gates * term[:, None]).sum(0) for term in terms]).reshape(shape)
    count, size = hardware.even_split(len(features), _CPU_GATES // inner.shape[1])

    def chunks(x: Array) -> Array:
        padded = jnp.pad(x, ((0, count * size - len(x)), (0, 0)))
        return padded.reshape(count, size, -1).swapaxes(1, 2)

    def add(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        terms, gates = native.in_one_call(lambda: factors(*chunk))
        return total + (terms @ gates).reshape(shape), None

    zeros = jnp.zeros(shape, jnp.result_type(features, cotangents))
    return lax.scan(add, zeros, (chunks(features), chunks(cotangents)))[0]
