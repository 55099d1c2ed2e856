"""Summed gradients in one kernel: JAX differentiates one sample, or there is a closed form."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.samples import one_sample, summed
from jaxpg.backends.cpu.traced import trace
from jaxpg.backends.interface import Mask, ModelObjective, Objective
from jaxpg.backends.lanes.program import differentiable_as
from jaxpg.backends.xla import gradient as on_xla
from jaxpg.backends.xla import shallow
from jaxpg.backends.xla.shallow import Shallow
from jaxpg.backends.xla.tuning import CPU


def _in_closed_form(
    machine: Machine, objective: ModelObjective, params: PyTree, samples: PyTree, mask: Mask | None
) -> tuple[PyTree, PyTree]:
    network, unpack = jax.vjp(partial(Shallow.pack, objective.model), params)

    def of_sample(sample: PyTree, counts: Array) -> tuple[Array, Any, PyTree]:
        found = on_xla.output_slopes(lambda f: f, objective, network, sample, counts)
        features, (slopes, extras) = found
        terms = jnp.stack(shallow.moment_terms(features, slopes[0]))
        return jnp.tensordot(terms, shallow.gates(network.inner, features), 0), slopes, extras

    moments, slopes, extras = summed(machine, of_sample, (samples, objective.played), mask)
    return *unpack(network.gradient(moments.reshape(-1, *network.inner.shape), *slopes)), extras


def summed_gradient(
    machine: Machine, objective: Objective, params: PyTree, samples: PyTree, mask: Mask | None
) -> tuple[PyTree, PyTree]:
    if on_xla.has_closed_form(objective, params):
        return _in_closed_form(machine, objective, params, samples, mask)
    traced, shared = trace(objective, params, one_sample(samples, mask)[0])

    def natively(shared: list[Array], params: PyTree, *batch: Any) -> tuple[PyTree, PyTree]:
        def masked(params: PyTree, sample: PyTree, counts: Array) -> tuple[Array, PyTree]:
            results = traced.in_jax(shared, params, sample)
            return jax.tree.map(lambda x: jnp.where(counts, x, 0).sum(), results)

        return summed(machine, partial(jax.grad(masked, has_aux=True), params), *batch)

    # For meta-gradients: XLA's form is a product over many samples, and so is its derivative.
    def in_tiles(shared: list[Array], *others: Any) -> tuple[PyTree, PyTree]:
        return on_xla.summed_gradient(CPU, partial(traced.in_jax, shared), *others)

    return differentiable_as(in_tiles, natively)(shared, params, samples, mask)
