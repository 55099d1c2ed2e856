"""How far one back end's update is from the reference's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxpg.algorithms.algorithm import Algorithm
from jaxpg.algorithms.metrics import Metrics
from jaxpg.presets import Preset

TOLERANCE = 1e-3


def relative_error(found: Any, wanted: Any) -> float:
    """Between two pytrees. A NaN that both have in one place does not count."""
    found, wanted = (
        np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in jax.tree.leaves(tree)])
        for tree in (found, wanted)
    )
    counts = ~(np.isnan(found) & np.isnan(wanted))
    size = max(np.linalg.norm(np.nan_to_num(wanted)), np.finfo(np.float32).tiny)
    return float(np.linalg.norm((found - wanted)[counts]) / size)


def for_comparing(preset: Preset, backend: str, **options: Any) -> Algorithm:
    """Its policy starts far from uniform, and its steps are the gradient, which Adam's are not."""
    own = {} if "policy" in {**preset.options, **options} else {"weight_init": "uniform"}
    plain = {"optimizer": optax.sgd(0.1), "entropy_coef": 0.01}
    return preset.build(backend=backend, **own | plain | options)


def one_update(algo: Algorithm, key: jax.Array) -> tuple[Any, Metrics]:
    """How it moves the networks, and its metrics."""

    @jax.jit
    def run(key: jax.Array) -> tuple[Any, Metrics]:
        before = algo.init(key)
        after, metrics = algo.step(before)
        weights = ((x.params, x.critic_params) for x in (after, before))
        return jax.tree.map(jnp.subtract, *weights), metrics

    with jax.default_matmul_precision("highest"):
        return run(key)


def errors(preset: Preset, backends: list[str], **options: Any) -> dict[str, float]:
    """For each back end, the larger relative error: in the update, or in its metrics."""
    wanted, *found = (
        one_update(for_comparing(preset, backend, **options), jax.random.key(0))
        for backend in ("reference", *backends)
    )
    worst = (float(np.max([*map(relative_error, results, wanted)])) for results in found)
    return dict(zip(backends, worst, strict=True))
