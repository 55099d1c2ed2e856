"""The closed form of a small policy with one hidden ReLU layer.

With x the features (and a 1), d the cotangent of the outputs, and g the 0/1 gate of each hidden
unit, every parameter's gradient follows from the sum over samples of d * x * g. No activation
is stored, and the outputs that the rollout computed are not computed again.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxpg.backends.xla import thin
from jaxpg.backends.xla.tuning import ACCELERATOR, Tuning
from jaxpg.distributions import Categorical, Gaussian, MultiCategorical
from jaxpg.models import MLP, Model, Prediction
from jaxpg.models.modules import NetworkPolicy
from jaxpg.models.policy import Policy
from jaxpg.models.protocol import Preprocessed
from jaxpg.sizes import even_split

# The work per sample grows with outputs * (features + 1); past this, autodiff is as fast.
_MOST_MOMENTS = 32

Moments = Float[Array, "output feature+1 hidden"]


class Shallow(struct.PyTreeNode):
    """An MLP's weights, packed. Discrete outputs are logits less the first, which saves one."""

    inner: Float[Array, "feature+1 hidden"]  # the last row is the bias
    outer: Float[Array, "hidden output"]
    bias: Float[Array, " output"]
    log_std: Float[Array, " output"] | None

    @classmethod
    def pack(cls, model: Model, params: PyTree) -> "Shallow":
        layers = params["params"]
        first, last = layers["Dense_0"], layers["Dense_1"]
        inner = jnp.concatenate([first["kernel"], first["bias"][None]])
        outer, bias = last["kernel"], last["bias"]
        if "log_std" in layers:
            mlp = _network(model)
            at_zero = mlp.in_action_units(bias, layers["log_std"])
            outer = outer * jnp.asarray(mlp.action_scale, outer.dtype)
            return cls(inner, outer, at_zero.mean, at_zero.log_std)
        return cls(inner, outer[:, 1:] - outer[:, :1], bias[1:] - bias[0], None)

    def outputs(
        self, tuning: Tuning, features: Float[Array, " feature"]
    ) -> Float[Array, " output"]:
        hidden = jnp.maximum(_before_relu(self.inner, features), 0)
        return thin.to_few(tuning, hidden, self.outer) + self.bias

    def prediction(self, policy: Any, outputs: Float[Array, " output"], mask: PyTree) -> Any:
        if self.log_std is not None:
            return Prediction(distribution=Gaussian(outputs, self.log_std))
        logits = jnp.concatenate([jnp.zeros_like(outputs[:1]), outputs])
        return policy.restricted(Prediction(distribution=Categorical(logits)), mask)

    def outputs_from_distribution(self, features: Array, played: Any, mask: PyTree) -> Array:
        if isinstance(played, Gaussian):
            return _known_outputs(self, features, played.mean)
        logits = flat_logits(played, mask)
        # Less the largest, so that an overflow is NaN, as it is in a softmax.
        logits -= functools.reduce(jnp.maximum, logits)
        return _known_outputs(self, features, logits[1:] - logits[0])

    def gradient(self, moments: Moments, bias: Array, log_std: Array | None) -> "Shallow":
        inner = (moments * self.outer.T[:, None]).sum(0)
        return Shallow(inner, (moments * self.inner).sum(1).T, bias, log_std)


@jax.custom_jvp
def _known_outputs(network: Shallow, features: Array, known: Array) -> Array:
    return known


@_known_outputs.defjvp
def _known_outputs_jvp(primals: Any, tangents: Any) -> Any:
    # To a meta-gradient, the outputs still depend on the weights.
    return jax.jvp(lambda network, x: network.outputs(ACCELERATOR, x), primals[:2], tangents[:2])


def _before_relu(inner: Array, features: Array) -> Array:
    return thin.from_few(features, inner[:-1]) + inner[-1]


def _network(model: Model) -> Any:
    if isinstance(model, Policy | Preprocessed):
        return _network(model.model)
    return model.network if isinstance(model, NetworkPolicy) else None


def mask_in(policy: Any, observation: PyTree) -> PyTree:
    return policy.mask_in(observation)


def flat_logits(played: Categorical | MultiCategorical, mask: PyTree) -> Array:
    """Outputs that give `played`. Any number will do for a masked action, as it is masked again."""
    is_in_parts = isinstance(played, MultiCategorical)
    logits: Any = jnp.concatenate(played.logits, -1) if is_in_parts else played.logits
    return logits if mask is None else jnp.where(logits == -jnp.inf, 0, logits)


def unsupported_reason(model: Model, params: PyTree) -> str | None:
    mlp = _network(model)
    if type(mlp) is not MLP:
        return "the policy is not the built-in MLP"
    if len(mlp.hidden) != 1 or mlp.activation != "relu":
        return "the policy does not have exactly one hidden layer of ReLU units"
    if mlp.value_head or "Conv_0" in params["params"]:
        return "the policy has a value head or convolutions"
    inputs = params["params"]["Dense_0"]["kernel"].shape[0]
    outputs = mlp.outputs - (mlp.initial_std is None)
    if not 0 < outputs * (inputs + 1) <= _MOST_MOMENTS:
        return f"the policy's {inputs} inputs and {mlp.outputs} outputs are outside the small range"
    return None


def features(model: Model, observation: PyTree) -> Float[Array, " feature"]:
    """The first layer's inputs."""
    if isinstance(model, Policy):
        return features(model.model, observation)
    if isinstance(model, Preprocessed):
        return features(model.model, model.preprocess(observation))
    return _network(model).features(observation)


def gates(inner: Float[Array, "feature+1 hidden"], features: Array) -> Float[Array, " hidden"]:
    before_relu = sum((x * inner[i] for i, x in enumerate(features)), inner[-1])
    return (before_relu > 0).astype(features.dtype)


def moment_terms(features: Iterable[Array], cotangents: Iterable[Array]) -> list[Array]:
    """What each gate is multiplied by: every cotangent times every feature, and times one."""
    return [term for d in cotangents for term in (*(d * x for x in features), d)]


def gated_moments(
    tuning: Tuning,
    inner: Float[Array, "feature+1 hidden"],
    features: Float[Array, "sample feature"],
    cotangents: Float[Array, "sample output"],
) -> Moments:
    def factors(features: Array, cotangents: Array) -> tuple[Array, Array]:
        """The terms and gates of a chunk whose samples lie along the last axis."""
        terms = jnp.stack(moment_terms(features, cotangents))
        return terms, jax.vmap(gates, (None, 1))(inner, features)

    shape = (cotangents.shape[1], *inner.shape)
    if not tuning.on_cpu:
        terms, opened = factors(features.T, cotangents.T)
        return jnp.stack([(opened * term[:, None]).sum(0) for term in terms]).reshape(shape)
    count, size = even_split(len(features), tuning.gates // inner.shape[1])

    def chunks(x: Array) -> Array:
        padded = jnp.pad(x, ((0, count * size - len(x)), (0, 0)))
        return padded.reshape(count, size, -1).swapaxes(1, 2)

    def add(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        terms, opened = factors(*chunk)
        return total + (terms @ opened).reshape(shape), None

    zeros = jnp.zeros(shape, jnp.result_type(features, cotangents))
    return lax.scan(add, zeros, (chunks(features), chunks(cotangents)))[0]
