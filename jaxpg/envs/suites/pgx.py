"""Pgx. The policy has one seat, and a step lasts until its next turn."""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pgx
from flax import struct
from jax import lax
from jaxtyping import Array, PyTree
from PIL import Image

from jaxpg.distributions import Categorical
from jaxpg.envs.protocol import NO_LIMIT, TimeStep
from jaxpg.envs.spaces import Discrete
from jaxpg.envs.suites.base import Suite

# No player can have more turns than this.
_MOST_TURNS = {
    "animal_shogi": 256,
    "chess": 256,
    "connect_four": 21,
    "gardner_chess": 256,
    "kuhn_poker": 2,
    "leduc_holdem": 8,
    "othello": 64,
    "shogi": 256,
    "sparrow_mahjong": 44,
    "tic_tac_toe": 5,
}


@struct.dataclass
class Match:
    max_steps_in_episode: int
    # From a key and an observation to an action, for every other seat. Default: any legal move.
    opponent: Callable[[Array, PyTree], Array] | None = struct.field(False, default=None)


class Table(NamedTuple):
    game: Any
    seat: Array
    owed: Array  # what the policy has earned, and no step has yet paid


def _observed(game: Any) -> dict[str, Array]:
    return {"observation": game.observation, "action_mask": game.legal_action_mask}


def _any_legal_move(key: Array, observation: dict[str, Array]) -> Array:
    allowed = observation["action_mask"]
    return Categorical(jnp.zeros(allowed.shape)).masked(allowed).sample(key)


class Adapter(Suite):
    base = pgx.Env

    @staticmethod
    def ids() -> Iterable[str]:
        return pgx.available_envs()

    @staticmethod
    def make(env_id: str) -> Any:
        return pgx.make(env_id)

    @staticmethod
    def default_params(env: Any) -> Match:
        # Hex and Go come in any size.
        points = getattr(env, "size", None) or getattr(getattr(env, "_game", None), "size", None)
        return Match(_MOST_TURNS.get(env.id, points**2 if points else NO_LIMIT))

    @property
    def action_space(self) -> Discrete:
        return Discrete(jax.eval_shape(self.env.init, jax.random.key(0)).legal_action_mask.size)

    def _moved(self, table: Table, action: Array, key: Array) -> Table:
        game = self.env.step(table.game, action, key)
        return Table(game, table.seat, table.owed + game.rewards[table.seat])

    def _at_next_turn(self, table: Table, key: Array) -> Table:
        opponent = self.params.opponent or _any_legal_move
        if not callable(opponent):
            raise TypeError(f"opponent must be a function of (key, observation), not {opponent!r}")

        def is_waiting(carry: tuple[Table, Array]) -> Array:
            game = carry[0].game
            return (game.current_player != table.seat) & ~(game.terminated | game.truncated)

        def let_move(carry: tuple[Table, Array]) -> tuple[Table, Array]:
            key, choice_key, step_key = jax.random.split(carry[1], 3)
            action = jnp.int32(opponent(choice_key, _observed(carry[0].game)))
            return self._moved(carry[0], action, step_key), key

        is_alone = self.env.num_players == 1
        return table if is_alone else lax.while_loop(is_waiting, let_move, (table, key))[0]

    def reset(self, key: Array) -> tuple[PyTree, Table]:
        game_key, seat_key, key = jax.random.split(key, 3)
        seat = jax.random.randint(seat_key, (), 0, self.env.num_players)
        table = self._at_next_turn(Table(self.env.init(game_key), seat, jnp.zeros(())), key)
        return _observed(table.game), table

    def step(self, key: Array, table: Table, action: Array) -> TimeStep:
        step_key, key = jax.random.split(key)
        game, seat, reward = self._at_next_turn(self._moved(table, action, step_key), key)
        paid = Table(game, seat, jnp.zeros(()))
        return TimeStep(_observed(game), paid, reward, game.terminated, game.truncated)

    def pictures(self, states: list[Any]) -> Iterator[np.ndarray]:
        import resvg_py

        for table in states:
            png = resvg_py.svg_to_bytes(table.game.to_svg())
            yield np.asarray(Image.open(io.BytesIO(png)).convert("RGBA"))
