"""How a batch of environments is split over the devices of a mesh."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxpg.collectives import AxisName


class Sharding(NamedTuple):
    mesh: Mesh | None
    axis_name: AxisName
    devices: int
    local_envs: int

    def device_index(self) -> Any:
        return lax.axis_index(self.axis_name) if self.axis_name else 0

    def first_env(self) -> Any:
        """The index, in the whole batch, of this device's first environment."""
        return self.device_index() * self.local_envs

    def on_each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        """`function`, run by each device on its share of what these partition specs split."""
        if (mesh := self.mesh) is None:
            return function
        specs = {"in_specs": inputs, "out_specs": outputs}
        mapped = jax.shard_map(function, mesh=mesh, check_vma=False, **specs)
        if AxisType.Explicit not in mesh.axis_types:
            return mapped
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), inputs)
        return lambda *args: mapped(*jax.device_put(args, shardings))


def split_batch(mesh: Any, num_envs: int) -> Sharding:
    if mesh is None:
        return Sharding(None, None, 1, num_envs)
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {mesh!r:.80}")
    if num_envs % mesh.size:
        raise ValueError(
            f"num_envs={num_envs} cannot be split evenly over the mesh's {mesh.size} "
            f"devices: use a multiple of {mesh.size}, or a smaller mesh"
        )
    return Sharding(mesh, mesh.axis_names, mesh.size, num_envs // mesh.size)
