"""What the kernels need of the device and of JAX. Each function gives what is missing, or None."""

from typing import Any

import jax

_FAMILIES = "8", "9", "10", "12"  # Ampere and Ada, Hopper, and Blackwell's two


def of_device(device: Any) -> str | None:
    if getattr(device, "compute_capability", "").partition(".")[0] not in _FAMILIES:
        return f"the device ({device.device_kind}) is not an Ampere, Ada, Hopper or Blackwell GPU"
    return None


def of_jax() -> str | None:
    if jax.__version_info__ < (0, 11):
        return f"JAX {jax.__version__} is older than 0.11 (which needs Python 3.12)"
    return "JAX is in 64-bit mode" if jax.config.read("jax_enable_x64") else None


def refusal(reason: str) -> ValueError:
    return ValueError(f'backend="fused" cannot be used, because {reason}')
