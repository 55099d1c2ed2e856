"""The fused back end. Stage by stage, what has no kernel is left to XLA."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from jaxpg.backends.gpu import delivery, gradient, requirements, returns, rollout
from jaxpg.backends.interface import Backend, Workload
from jaxpg.backends.lanes.operations import UnsupportedError

ROLLOUT, GRADIENT = "the rollout", "the policy's gradient"


def backend(on_xla: Backend, reasons: dict[str, str | None] | None) -> Backend:
    """Given `unsupported_reasons`. With none, a stage that its kernel cannot serve raises."""

    def stage(name: str, kernel: Callable[..., Any], *args: Any) -> Any:
        try:
            return kernel(*args)
        except UnsupportedError as error:
            if reasons is None:
                raise requirements.refusal(f"{name} has {error}") from None
        return getattr(on_xla, name)(*args)

    kernels: dict[str, Any] = {"discounted_sums": partial(returns.discounted_sums, on_xla)}
    if not (reasons and reasons[ROLLOUT]):
        kernels |= {
            name: getattr(rollout, name) for name in ("episodes", "episode_sums", "segment")
        }
    if not (reasons and reasons[GRADIENT]):
        kernels["summed_gradient"] = partial(gradient.summed_gradient, on_xla)
    stages: Any = {name: partial(stage, name, kernel) for name, kernel in kernels.items()}
    return replace(on_xla, run_update=delivery.run_update, **stages)


def unsupported_reasons(workload: Workload) -> dict[str, str | None]:
    """For the rollout and each network's gradient: why it must stay on XLA, or None."""
    reasons: dict[str, str | None] = {ROLLOUT: None}

    def find_reasons(params: Any) -> None:
        player = workload.make_player(params)
        try:
            rollout.Rollout(player, workload.num_envs)
        except UnsupportedError as error:
            reasons[ROLLOUT] = f"it has {error}"
        reasons[GRADIENT] = gradient.unsupported_reason(player.model, params)
        if not workload.on_policy:
            reasons[GRADIENT] = "its kernel needs the weights that played the batch"
        if "critic" in workload.make_networks():
            reasons["the critic"] = "it has no kernel"

    jax.eval_shape(find_reasons, workload.params)
    return reasons
