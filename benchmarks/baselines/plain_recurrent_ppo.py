"""Recurrent PPO as it is usually written in JAX, for discrete actions.

Dense layers take all steps at once, only the cell is scanned, and minibatches are whole sequences.
"""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.baselines.plain_ppo import PlainPPO


class PlainRecurrentPPO(PlainPPO):
    @partial(jax.jit, static_argnums=0)
    def init(self, key: jax.Array, params: Any) -> Any:
        params, opt_state, positions, key = super().init(key, params)
        memory = jnp.zeros((self.options.num_envs, self.options.hidden[-1]))
        return params, opt_state, (*positions, (memory, memory)), key

    def _unroll(self, params: Any, memory: Any, x: Any, done: Any) -> Any:
        """One network's last memory and its outputs, on (time, env) arrays."""
        layers, (*widths, units) = params["params"], self.options.hidden
        x = x.reshape(*done.shape, -1)

        def dense(number: int, x: jax.Array) -> jax.Array:
            return x @ layers[f"Dense_{number}"]["kernel"] + layers[f"Dense_{number}"]["bias"]

        def step(memory: jax.Array, now: Any) -> Any:
            memory, y = nn.GRUCell(units).apply({"params": layers["GRUCell_0"]}, memory, now[0])
            return jnp.where(now[1][:, None], 0, memory), y

        for number in range(len(widths)):
            x = getattr(nn, self.options.activation)(dense(number, x))
        memory, x = lax.scan(step, memory, (x, done))
        return memory, dense(len(widths), x)

    def _both(self, params: Any, memories: Any, observations: Any, done: Any) -> Any:
        pairs = zip(params, memories, strict=True)
        memories, (logits, values) = zip(
            *(self._unroll(*x, observations, done) for x in pairs), strict=True
        )
        return memories, logits, values[..., 0]

    def _look(self, params: Any, positions: Any) -> Any:
        going_on = jnp.zeros((1, self.options.num_envs), bool)
        memories, logits, value = self._both(params, positions[2], positions[0][None], going_on)
        return memories, logits[0], value[0]

    def _last_value(self, params: Any, positions: Any) -> jax.Array:
        return self._look(params, positions)[2]

    def _step(self, params: Any, positions: Any, key: jax.Array) -> Any:
        memories, logits, value = self._look(params, positions)
        later, record = self._act(positions, logits, value, key)
        return (*later, tuple(jnp.where(record[-1][:, None], 0, x) for x in memories)), record

    def _minibatches(self, key: jax.Array, columns: Any, done: jax.Array, start: Any) -> Any:
        def pick(index: jax.Array) -> Any:
            batch = jax.tree.map(lambda x: x[:, index], (columns, done))
            return *batch, jax.tree.map(lambda x: x[index], start[2])

        return self._shuffled(key, self.options.num_envs), pick

    def _loss(self, params: Any, batch: Any) -> jax.Array:
        (observations, *others), done, memories = batch
        outputs = self._both(params, memories, observations, done)[1:]
        return self._loss_of(*(lax.collapse(x, 0, 2) for x in (*outputs, *others)))
