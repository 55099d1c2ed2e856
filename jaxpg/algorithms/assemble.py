"""Turns an algorithm's one update into its public, compiled functions."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxpg import checks, policies, rollout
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
            return build(options_type(*args, **keywords))

        factory.__dict__["__signature__"] = signature.replace(return_annotation=Algorithm)
        return factory

    return decorate


def _shaped_like(name: str, tree: PyTree, shapes: PyTree) -> PyTree:
    """`tree` with the dtypes of `shapes`, whose structure and shapes it must have."""
    try:
        arrays = jax.tree.map(lambda like, x: jnp.asarray(x).astype(like.dtype), shapes, tree)
        if jax.tree.all(jax.tree.map(lambda like, x: like.shape == x.shape, shapes, arrays)):
            return arrays
    except (ValueError, TypeError):
        pass
    wanted, found = (jax.tree.map(jnp.shape, x) for x in (shapes, tree))
    raise ValueError(f"{name} must have the shapes {wanted}, not {found}; use jax.vmap for a batch")


def _batch_bytes(agent: Agent, steps: int) -> int:
    """Roughly what one update holds. Raises if the device cannot."""
    options, (observation, state) = agent.options, agent.task.shapes

    def size(tree: PyTree) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))

    per_step = size(observation) + 4 * agent.task.action_size + 20
    if agent.runs_on:  # the next observation, and a reset drawn ahead, at every step
        per_step += 2 * size(observation) + size(state)
    needed = steps * options.num_envs * per_step
    if hardware.on_cpu():
        here = needed // (1 if options.mesh is None else jax.process_count())
    else:
        here = needed // agent.devices
    length = "rollout_steps" if agent.runs_on else "horizon"
    batch = f"num_envs={options.num_envs} with {length}={steps}"
    if here > (capacity := hardware.memory_bytes()):
        raise ValueError(
            f"{batch} needs about {here / 1e9:.1f} GB of memory, but the device has "
            f"{capacity / 1e9:.1f} GB: lower one of them"
        )
    if steps * options.num_envs >= 2**31:
        raise ValueError(f"{batch} makes 2**31 or more steps per update: lower one of them")
    return needed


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
    batch_bytes = _batch_bytes(agent, steps)
    layout: dict[str, Any] = dict.fromkeys(State.__dataclass_fields__, whole)
    split = State(**layout).replace(actors=PartitionSpec(agent.axis_name))

    @jax.jit
    def init(key: Array, params: PyTree = None) -> State:
        if params is not None:
            params = _shaped_like("params", params, agent.param_shapes)
        return _on_mesh(agent, agent.initial_state, (whole, whole), split)(
            streams.typed(key), params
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
        return _on_mesh(agent, local_step, (split,), (split, whole))(state)

    @functools.partial(jax.jit, static_argnums=1)
    def compiled_train(state: State, num_updates: int) -> tuple[State, Metrics]:
        def updates(state: State) -> tuple[State, Metrics]:
            return lax.scan(lambda state, _: local_step(state), state, length=num_updates)

        return _on_mesh(agent, updates, (split,), (split, whole))(state)

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def compiled_evaluate(state: State, key: Array, num_episodes: int, greedy: bool) -> Array:
        share = -(-num_episodes // agent.devices)

        def play(state: State, key: Array) -> Array:
            policy, axis = agent.seeing(agent.policy, state), agent.axis_name
            first = lax.axis_index(axis) * share if axis else 0
            mine = rollout.episode_returns(
                task, policy, state.params, key, share, greedy=greedy, first_env=first
            )
            return lax.all_gather(mine, axis, tiled=True)[:num_episodes] if axis else mine

        return _on_mesh(agent, play, (split, whole), whole)(state, streams.typed(key))

    @jax.jit
    def distribution(state: State, observation: PyTree) -> Distribution:
        observation = _shaped_like("observation", observation, task.shapes[0])
        return policies.distribution(agent.seeing(agent.policy, state), state.params, observation)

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
    return Algorithm(name, agent.options, backend, *functions, *objects, batch_bytes)
