"""Chooses between the XLA stages and the fused kernels, and says why."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxpg import gradient, returns, rollout
from jaxpg.compute import hardware

# "auto" takes the kernels only once tests/test_gpu.py has passed on a real GPU.
_CHECKED_ON_A_GPU = False


class Backend(NamedTuple):
    name: str  # "xla" or "fused"
    reason: str


class Stages(NamedTuple):
    """The stages that have a fused form. Both forms have the same signatures."""

    episodes: Callable[..., rollout.Trajectory]
    discounted_sums: Callable[..., jax.Array]
    gradient_and_entropy: Callable[..., Any]


_on_policy_gradient = partial(gradient.gradient_and_entropy, on_policy=True)
XLA_STAGES = Stages(rollout.episodes, returns.discounted_sums, _on_policy_gradient)


def fused_stages() -> Stages:
    from jaxpg.kernels import gradient, returns, rollout  # Pallas is slow to import

    fused_gradient = partial(_on_policy_gradient, moments_kernel=gradient.gated_moments)
    return Stages(rollout.episodes, returns.discounted_sums, fused_gradient)


def device_obstacle() -> str | None:
    device = hardware.device()
    # The kernels' layouts are made for Hopper cards.
    if getattr(device, "compute_capability", None) != "9.0":
        return f"the device ({device.device_kind}) is not a Hopper GPU, such as the H100"
    return None


def _auto_obstacle() -> str | None:
    unchecked = 'the kernels have not yet been checked on a GPU (backend="fused" tries them)'
    return device_obstacle() or (None if _CHECKED_ON_A_GPU else unchecked)


def _jax_obstacle() -> str | None:
    if jax.__version_info__ < (0, 11):
        return f"JAX {jax.__version__} is older than 0.11 (which needs Python 3.12)"
    return "JAX is in 64-bit mode" if jax.config.read("jax_enable_x64") else None


def refusal(reason: str) -> ValueError:
    return ValueError(f'backend="fused" cannot be used, because {reason}')


def choose_backend(requested: str, obstacle: Callable[[], str | None]) -> tuple[Backend, Stages]:
    """`obstacle` says what about the algorithm, its task or its policy rules out the kernels."""
    if requested == "xla":
        return Backend("xla", "it was asked for"), XLA_STAGES
    # A fused step may be lowered for a GPU from any machine, so its device is checked later.
    reason = (requested == "auto" and _auto_obstacle()) or _jax_obstacle() or obstacle()
    if not reason:
        why = "it was asked for" if requested == "fused" else "the GPU, task and policy allow it"
        return Backend("fused", why), fused_stages()
    if requested == "fused":
        raise refusal(reason)
    return Backend("xla", reason), XLA_STAGES
