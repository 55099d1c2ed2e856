"""Process-wide set-up. The library leaves these choices to its caller; the commands make them."""

import atexit
import gc
import logging
import os
import platform
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax.sharding import Mesh


def collect_garbage_rarely() -> None:
    """Imports and tracing make a million objects that stay. Searching them takes half a second."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def hide_abandoned_writes() -> None:
    """When one write of a checkpoint fails, each of the others would print a traceback."""

    def report(event: Any) -> None:
        if event.exc_value is None or event.exc_value.args != ("Event loop is closed",):
            sys.__unraisablehook__(event)

    sys.unraisablehook = report
    for name in "asyncio", "absl":
        logging.getLogger(name).setLevel(logging.CRITICAL)


def draw_without_a_display() -> None:
    """MuJoCo chooses how it draws as it is imported, and by default needs a window."""
    if platform.system() == "Linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")


def useful_devices(options: Any, available: int, least_envs: int) -> int:
    """The most devices that split the batch, and PPO's minibatches, evenly and not too thinly."""
    steps, minibatches = getattr(options, "rollout_steps", 1), getattr(options, "minibatches", 1)
    for count in range(min(available, options.num_envs // least_envs), 1, -1):
        envs, left_over = divmod(options.num_envs, count)
        if not left_over and envs * steps % minibatches == 0:
            return count
    return 1


def local_devices(asked: int | None, saved: int | None = None) -> list[Any]:
    """Start JAX: its accelerators, or else so many CPU devices. Call before importing gymnax."""
    import jax

    with suppress(RuntimeError):  # called from a program in which JAX has already started
        jax.config.update("jax_num_cpu_devices", asked or saved or 1)
    devices = jax.local_devices()
    if asked and asked > len(devices):
        raise ValueError(f"--devices {asked} is more than the {len(devices)} that JAX can see")
    return devices


def use_only_the_cpu() -> None:
    """Before JAX starts. With its CUDA plugin and no card, it would otherwise fail to."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def choose_mesh(options: Any, asked: int | None = None, saved: int | None = None) -> "Mesh | None":
    """Start JAX, and choose the devices to split `options.num_envs` over. One needs no mesh.

    Raises if fewer devices exist than were `asked` for. `saved`, the count that a run began with,
    is kept if there are so many.
    """
    import jax

    from jaxpg.backends import devices

    found = local_devices(asked, saved)
    if asked or (saved and saved <= len(found)):
        count = asked or saved
    else:
        most = devices.worth_splitting_over(found)
        count = useful_devices(options, most, devices.LEAST_ENVS_PER_DEVICE)
    return None if count == 1 else jax.sharding.Mesh(found[:count], ("envs",))
