"""Summed gradients in bounded memory: by autodiff over tiles, or in closed form."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg.backends.interface import Mask, ModelObjective, Objective
from jaxpg.backends.xla import convolutions, rewritings, shallow, tiles
from jaxpg.backends.xla.packing import pack, unpack
from jaxpg.backends.xla.shallow import Moments, Shallow
from jaxpg.backends.xla.tuning import Tuning
from jaxpg.sizes import size_in_bytes

_PART_SAMPLES, _MOST_PARTS, _MOST_BYTES = 128, 256, 2**24  # the last is for all their gradients


def has_closed_form(objective: Objective, params: PyTree) -> TypeGuard[ModelObjective]:
    return (
        isinstance(objective, ModelObjective)
        and objective.played is not None
        and not shallow.unsupported_reason(objective.model, params)
    )


def slopes_at(
    rewrite: Callable[..., Any],
    objective: ModelObjective,
    network: Shallow,
    outputs: Array,
    allowed: PyTree,
    others: Any,
    valid: Array,
) -> Any:
    """For a sample's outputs, action mask and other entries: ((slopes, log_std's), extras)."""

    def of_outputs(outputs: Array, log_std: Array | None, allowed: PyTree, others: Any) -> Any:
        prediction = network.replace(log_std=log_std).prediction(objective.model, outputs, allowed)
        return objective.of_prediction(prediction, *others)

    slopes = jax.grad(rewrite(of_outputs), (0, 1), has_aux=True)
    parts = slopes(outputs, network.log_std, allowed, others)
    return jax.tree.map(lambda x: jnp.where(valid, x, 0), parts)


def output_slopes(
    rewrite: Callable[..., Any],
    objective: ModelObjective,
    network: Shallow,
    sample: Any,
    valid: Array,
) -> tuple[Array, Any]:
    """For a sample and its distribution: the features, and `slopes_at` its outputs."""
    (observation, *others), played = sample
    features = shallow.features(objective.model, observation)
    allowed = shallow.mask_in(objective.model, observation)
    outputs = network.outputs_from_distribution(features, played, allowed)
    return features, slopes_at(rewrite, objective, network, outputs, allowed, others, valid)


def closed_form(
    tuning: Tuning,
    objective: ModelObjective,
    network: Shallow,
    gated_moments: Callable[..., Moments],
    samples_and_played: tuple[PyTree, PyTree],
    valid: Array,
) -> tuple[Shallow, PyTree]:
    """The packed gradient and the extras, summed over the leading axes that `valid` has."""
    each: Any = partial(output_slopes, partial(rewritings.faster, tuning), objective, network)
    for _ in valid.shape:
        each = jax.vmap(each)
    features, parts = each(samples_and_played, valid)
    (bias, log_std), extras = jax.tree.map(lambda x: x.sum(tuple(range(valid.ndim))), parts)
    packed = network.gradient(gated_moments(network.inner, features, parts[0][0]), bias, log_std)
    return jax.tree.map(lambda x, like: x.astype(like.dtype), packed, network), extras


def _by_autodiff(
    objective: Objective, params: PyTree, samples: PyTree, valid: Array
) -> tuple[PyTree, PyTree]:
    def sums(params: PyTree) -> tuple[Array, PyTree]:
        results = jax.vmap(objective, (None, 0))(params, samples)
        return jax.tree.map(lambda x: jnp.where(valid, x, 0).sum(), results)

    return jax.grad(sums, has_aux=True)(params)


def _by_parts(
    objective: Objective, params: PyTree, samples: PyTree, valid: Array
) -> tuple[PyTree, PyTree]:
    """An accelerator takes two launches for a long sum. Over parts, all sums share the second."""
    most = min(
        len(valid) // _PART_SAMPLES, _MOST_PARTS, _MOST_BYTES // max(size_in_bytes(params), 1)
    )
    count = max((n for n in range(1, most + 1) if len(valid) % n == 0), default=1)
    parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), (samples, valid))
    of_parts = jax.vmap(partial(_by_autodiff, objective, params))(*parts)
    sums = jax.tree.map(lambda x: x.sum(0), jax.vmap(pack)(of_parts))
    return unpack(sums, jax.eval_shape(lambda: jax.tree.map(lambda x: x[0], of_parts)))


def _sums_of_extras(objective: Objective, params: PyTree, samples: PyTree) -> PyTree:
    """As the shapes and dtypes that masking and summing them gives."""

    def sums() -> PyTree:
        _, extras = objective(params, jax.tree.map(lambda x: x[0, 0], samples))
        return jax.tree.map(lambda x: jnp.where(True, x, 0).sum(), extras)

    return jax.eval_shape(sums)


def summed_gradient(
    tuning: Tuning, objective: Objective, params: PyTree, samples: PyTree, mask: Mask | None
) -> tuple[PyTree, PyTree]:
    extras = _sums_of_extras(objective, params, samples)
    if not has_closed_form(objective, params):
        summed = _by_autodiff if tuning.on_cpu else _by_parts
        of_tile: Any = partial(summed, rewritings.faster(tuning, objective), params)
        tuning = convolutions.with_small_tiles(tuning, partial(objective, params), samples)
        of_tile = convolutions.in_fast_order(tuning, of_tile)
        return tiles.sum_steps(tuning, of_tile, (params, extras), samples, mask)
    network, to_params = jax.vjp(partial(Shallow.pack, objective.model), params)
    moments = partial(shallow.gated_moments, tuning)
    # An accelerator stores a whole tile's gates.
    most = tuning.shallow_tile if tuning.on_cpu else tuning.gates // network.inner.shape[1]
    packed, extras = tiles.sum_steps(
        tuning._replace(tile=min(tuning.shallow_tile, most)),
        partial(closed_form, tuning, objective, network, moments),
        (network, extras),
        (samples, objective.played),
        mask,
    )
    return *to_params(packed), extras
