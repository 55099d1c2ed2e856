"""Turns an algorithm's one update into its public, compiled functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxpg import checks, policies, rollout
from jaxpg.algorithms import memory, transfer
from jaxpg.algorithms.agent import Agent
from jaxpg.algorithms.interface import Algorithm, Metrics, State
from jaxpg.compute import batching, hardware, streams
from jaxpg.distributions import Distribution
from jaxpg.kernels.backend import Backend
from jaxpg.options import Options, check_keywords

Keywords = ParamSpec("Keywords")
SomeOptions = TypeVar("SomeOptions", bound=Options)
Update = Callable[[State, Array], tuple[State, Metrics]]


def takes(
    options_type: Callable[Keywords, SomeOptions],
) -> Callable[[Callable[[SomeOptions], Algorithm]], Callable[Keywords, Algorithm]]:
    """Give a function of one options object that object's fields as its keywords."""
    signature = inspect.signature(options_type)

    def decorate(build: Callable[[SomeOptions], Algorithm]) -> Callable[Keywords, Algorithm]:
        @functools.wraps(build)
        def factory(*args: Keywords.args, **keywords: Keywords.kwargs) -> Algorithm:
            check_keywords(build.__name__, keywords)
            return build(cast(Any, options_type).from_keywords(*args, **keywords))

        factory.__dict__["__signature__"] = signature.replace(return_annotation=Algorithm)
        return factory

    return decorate


def _on_mesh(agent: Agent, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
    """`function` run by each device of the mesh, on its share of what the specs split."""
    mesh = agent.options.mesh
    if mesh is None:
        return function
    mapped = jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    if AxisType.Explicit not in mesh.axis_types:
        return mapped
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), inputs)
    return lambda *args: mapped(*jax.device_put(args, shardings))


def assemble(name: str, agent: Agent, update: Update, steps: int, backend: Backend) -> Algorithm:
    """`update(state, key)` handles one device's environments, for at most `steps` steps each."""
    task, whole = agent.task, PartitionSpec()
    batch_bytes = memory.check_update(agent, steps)
    layout: dict[str, Any] = dict.fromkeys(State.__dataclass_fields__, whole)
    split = State(**layout).replace(
        actors=PartitionSpec(agent.axis_name), made_with=agent.made_with
    )

    def on_mesh(function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """For a `function` whose first argument is a state."""
        mapped = _on_mesh(agent, function, inputs, outputs)
        return lambda state, *args: mapped(transfer.adopted(agent, state), *args)

    @jax.jit
    def init(key: Array, params: PyTree = None, *, start_from: State | None = None) -> State:
        learned = transfer.learned_parts(agent, params, start_from)
        return _on_mesh(agent, agent.initial_state, (whole, whole), split)(
            streams.typed(key), learned
        )

    @jax.jit  # so that it is traced once, however many lengths `train` is called with
    def local_step(state: State) -> tuple[State, Metrics]:
        key, update_key = jax.random.split(state.key)
        work = functools.partial(update, state.replace(key=None), update_key)
        # Under `vmap`, only a few members' trajectories exist at once, and stay in a CPU's cache.
        room = rollout.members_at_once(agent.policy, state.params, agent.local_envs)
        after, metrics = batching.in_groups(work, room) if hardware.on_cpu() else work()
        return after.replace(key=key), metrics

    @jax.jit
    def step(state: State) -> tuple[State, Metrics]:
        return on_mesh(local_step, (split,), (split, whole))(state)

    @functools.partial(jax.jit, static_argnums=1)
    def compiled_train(state: State, num_updates: int) -> tuple[State, Metrics]:
        memory.check_results("num_updates", num_updates, len(Metrics._fields))

        def updates(state: State) -> tuple[State, Metrics]:
            return lax.scan(lambda state, _: local_step(state), state, length=num_updates)

        return on_mesh(updates, (split,), (split, whole))(state)

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def compiled_evaluate(state: State, key: Array, num_episodes: int, greedy: bool) -> Array:
        memory.check_results("num_episodes", num_episodes, 1)
        share = -(-num_episodes // agent.devices)

        def play(state: State, key: Array) -> Array:
            policy, axis = agent.seeing(agent.policy, state), agent.axis_name
            first = lax.axis_index(axis) * share if axis else 0
            mine = rollout.episode_returns(
                task, policy, state.params, key, share, greedy=greedy, first_env=first
            )
            return lax.all_gather(mine, axis, tiled=True)[:num_episodes] if axis else mine

        return on_mesh(play, (split, whole), whole)(state, streams.typed(key))

    @jax.jit
    def distribution(state: State, observation: PyTree) -> Distribution:
        observation = transfer.shaped_like("observation", observation, task.shapes[0])
        policy = agent.seeing(agent.policy, transfer.adopted(agent, state))
        return policies.distribution(policy, state.params, observation)

    @functools.partial(jax.jit, static_argnames="greedy")
    def act(state: State, key: Array, observation: PyTree, greedy: bool = False) -> Array:
        choices = distribution(state, observation)
        return task.to_env(choices.mode() if greedy else choices.sample(streams.typed(key)))

    def train(state: State, num_updates: int) -> tuple[State, Metrics]:
        return compiled_train(state, checks.count("num_updates", num_updates))

    def evaluate(state: State, key: Array, num_episodes: int = 100, greedy: bool = False) -> Array:
        return compiled_evaluate(state, key, checks.count("num_episodes", num_episodes), greedy)

    functions = init, step, train, evaluate, act, distribution
    objects = task.env, task.params, agent.policy, agent.critic
    return Algorithm(
        name, agent.options, backend, *functions, *objects, batch_bytes, frozenset(agent.unused)
    )
