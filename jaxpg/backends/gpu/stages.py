"""The stages that have kernels, and the workloads that those cannot serve."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax

from jaxpg.backends.gpu import gradient, requirements, returns, rollout
from jaxpg.backends.interface import Backend, Workload
from jaxpg.backends.xla import shallow

NEVER_FUSED = "evaluation and any critic run on XLA"
_NO_SEGMENTS = "the kernels serve whole episodes, which only reinforce plays"


def _refuse_segment(*_: Any) -> NoReturn:
    raise requirements.refusal(_NO_SEGMENTS)


def kernels(fallback: Backend) -> dict[str, Callable[..., Any]]:
    """By their stages' names. A critic's gradient, and a discount per step, go to `fallback`."""
    return {
        "episodes": rollout.episodes,
        "segment": _refuse_segment,
        "discounted_sums": partial(returns.discounted_sums, fallback),
        "summed_gradient": partial(gradient.summed_gradient, fallback),
    }


def unsupported_reasons(workload: Workload) -> dict[str, str | None]:
    """For each stage that the workload needs: why it must stay on XLA, or None."""
    reasons: dict[str, str | None] = {}

    def find_reasons() -> None:
        player = workload.make_player()
        if workload.whole_episodes:
            reasons["episodes"] = rollout.unsupported_reason(player)
            reasons["discounted_sums"] = None
        else:
            reasons["segment"] = _NO_SEGMENTS
            reasons["discounted_sums"] = "the kernel takes one discount for all steps"
        if workload.on_policy:
            reasons["summed_gradient"] = shallow.unsupported_reason(player.model, player.params)
        else:
            reasons["summed_gradient"] = "the kernel needs the weights that played the batch"

    jax.eval_shape(find_reasons)
    return reasons
