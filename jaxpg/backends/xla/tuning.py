"""Block sizes for each kind of device."""

from typing import NamedTuple


class Tuning(NamedTuple):
    on_cpu: bool
    lanes: int  # environments stepped together
    tile: int  # samples differentiated together
    shallow_tile: int  # the same for the closed-form gradient
    gates: int  # of hidden units over samples, that it computes at a time
    unroll: int  # environment steps per loop iteration
    restart_share: int  # costly resets are computed for one in so many environments at a time

    def sequences_at_once(self, steps: int) -> int:
        """That are differentiated together. Too few would make each step's products slow."""
        return max(self.tile // steps, 64)


# A CPU wants blocks that stay in cache. An accelerator wants few, large launches.
CPU = Tuning(
    on_cpu=True, lanes=256, tile=2560, shallow_tile=2560, gates=2**16, unroll=1, restart_share=64
)
ACCELERATOR = Tuning(
    on_cpu=False,
    lanes=2**18,
    tile=2**20,
    shallow_tile=2**22,
    gates=2**28,
    unroll=10,
    restart_share=8,
)
