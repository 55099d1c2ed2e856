"""What the built-in distributions share: they sample in two stages."""

from flax import struct
from jaxtyping import Array


class Sampler(struct.PyTreeNode):
    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        """Draws, with `shape` before the batch axes.

        Args:
            key: A random key.
            shape: How many draws for each distribution of the batch.
        """
        return self.from_noise(self.noise(key, shape))

    def noise(self, key: Array, shape: tuple[int, ...] = ()) -> Array:
        """The randomness of `sample`, which needs only shapes, and so can be drawn ahead.

        Args:
            key, shape: As for `sample`.
        """
        raise NotImplementedError

    def from_noise(self, noise: Array) -> Array:
        """The rest of `sample`.

        Args:
            noise: From `noise`.
        """
        raise NotImplementedError
