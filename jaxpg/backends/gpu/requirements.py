"""What the kernels need of the device and of JAX. Each function gives what is missing, or None."""

from typing import Any

import jax


def of_device(device: Any) -> str | None:
    # The kernels' layouts are made for Hopper cards.
    if getattr(device, "compute_capability", None) != "9.0":
        return f"the device ({device.device_kind}) is not a Hopper GPU, such as the H100"
    return None


def of_jax() -> str | None:
    if jax.__version_info__ < (0, 11):
        return f"JAX {jax.__version__} is older than 0.11 (which needs Python 3.12)"
    return "JAX is in 64-bit mode" if jax.config.read("jax_enable_x64") else None


def refusal(reason: str) -> ValueError:
    return ValueError(f'backend="fused" cannot be used, because {reason}')
