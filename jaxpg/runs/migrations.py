"""What a run from an earlier release lacks, and what stands in for it.

- A new option is listed in `EARLIER_BEHAVIOUR`, with the value that does what was done without it.
- A new metric needs nothing: `log` leaves its cells empty in the rows that were written before.
- A new field of the state needs nothing: `saving.restore` starts it as `init` does.
- An array that changes its name or shape is converted in `upgraded_arrays`.

The groups of a sweep hold states and metrics too, and must then be converted in `SweepDirectory`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxpg.options import ALGORITHMS

EARLIER_BEHAVIOUR: dict[str, Any] = {
    "adam_epsilon": 1e-8,
    "channels": 16,
    "encoder": "mlp",
    "mask_actions": False,
    "memory": "none",
    "min_std": 0.0,
    "scale_actions": False,
    "scale_observations": False,
    "shared_trunk": False,
    "target_kl": None,
    "value_coef": 0.5,
}


def upgraded_options(algo: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Every plain option that this release has."""
    defaults = ALGORITHMS[algo].defaults()
    if unknown := stored.keys() - defaults.keys():
        raise ValueError(f"it has the unknown option {min(unknown)}: upgrade jaxpg")
    earlier = {name: EARLIER_BEHAVIOUR.get(name, x) for name, x in defaults.items()}
    return earlier | dict(stored)


def upgraded_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A checkpoint's arrays as this release has them. Those that are so already are left alone."""
    upgraded = dict(arrays)
    for name, array in arrays.items():
        # Format 1 has one count for all the features of an observation.
        if name.startswith("observation_stats.") and name.endswith(".count"):
            upgraded[name] = np.broadcast_to(array, arrays[name.replace("count", "mean")].shape)
    return upgraded
