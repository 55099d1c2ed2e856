"""What jaxpg needs of a distribution over actions."""

from typing import Protocol, runtime_checkable

from jaxtyping import Array, Float


@runtime_checkable
class Distribution(Protocol):
    """Any pytree with these methods. jaxpg calls them for one observation at a time.

    An action is an integer for a `Discrete` space, a vector of them for a tuple of such spaces,
    and a flat vector for a `Box`. Action masks need one more method, like `Categorical.masked`.
    """

    def sample(self, key: Array, /) -> Array:
        """One action.

        Args:
            key: A random key.
        """

    def log_prob(self, action: Array, /) -> Float[Array, ""]:
        """The logarithm of an action's probability or density, summed over its dimensions.

        Args:
            action: One that `sample` gave.
        """

    def entropy(self) -> Float[Array, ""]:
        """The entropy or an estimate of it, for the entropy bonus and the metrics."""

    def mode(self) -> Array:
        """The action of greedy play."""
