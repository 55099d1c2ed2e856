"""The built-in network with memory."""

from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array, PyTree

from jaxpg import checks
from jaxpg.models.mlp import MLP

_CELLS: dict[str, Any] = {"gru": nn.GRUCell, "lstm": nn.LSTMCell}


class RNN(MLP):
    """An `MLP` whose last hidden layer is recurrent. It has the interface of Flax's cells.

    Args:
        outputs, hidden, activation, weight_init, initial_std, categories, pixels: As for `MLP`.
        log_bases, action_center, action_scale, encoder, channels, value_head: Likewise.
        output_gain: Likewise.
        memory: "gru" or "lstm".

    Example:
        >>> key, policy = jax.random.key(0), jaxpg.RNN(outputs=2, hidden=(32, 16))
        >>> carry = policy.initialize_carry(key, (4,))
        >>> params = policy.init(key, carry, jnp.zeros(4))
        >>> carry, logits = policy.apply(params, carry, jnp.ones(4))
        >>> carry.shape, logits.shape
        ((16,), (2,))
    """

    memory: str = "gru"

    @nn.nowrap
    def _cell(self, **keywords: Any) -> Any:
        if not self.hidden:
            raise ValueError(f"memory={self.memory!r} needs a hidden layer: the last one holds it")
        return _CELLS[checks.choice("memory", self.memory, _CELLS)](self.hidden[-1], **keywords)

    @nn.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> PyTree:
        """Zeros, for one environment.

        Args:
            rng, input_shape: As Flax's cells take them. They make no difference.
        """
        return self._cell(parent=None).initialize_carry(rng, (1,))

    @nn.compact
    def __call__(self, carry: PyTree, observation: PyTree) -> tuple[PyTree, Any]:  # type: ignore[override]
        later, x = self._cell()(carry, self._trunk(observation, self.hidden[:-1]))
        # 64-bit observations would widen it.
        return jax.tree.map(lambda new, old: new.astype(old.dtype), later, carry), self._heads(x)
