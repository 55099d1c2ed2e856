"""What an update is made of: plain data, built once from the options."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxpg import backends
from jaxpg.algorithms import networks, normalizers, optimizers, validation
from jaxpg.algorithms.networks import Learner
from jaxpg.algorithms.sharding import Sharding, split_batch
from jaxpg.backends import Backend, Choice, Workload
from jaxpg.envs.resolve import as_task
from jaxpg.envs.task import Task
from jaxpg.models import Model
from jaxpg.options import MEANING_OPTIONS, Options
from jaxpg.rollout import Player

SomeOptions = TypeVar("SomeOptions", bound=Options)
TheseOptions_co = TypeVar("TheseOptions_co", bound=Options, covariant=True)


@dataclass(frozen=True, eq=False)
class Parts(Generic[TheseOptions_co]):
    options: TheseOptions_co
    task: Task
    policy: Learner
    critic: Learner | None  # None too if the policy has a value head
    has_value_head: bool
    sharding: Sharding
    backend: Backend
    choice: Choice
    episodes_span_updates: bool
    unused_options: frozenset[str]

    @property
    def has_memory(self) -> bool:
        models = (learner.model for learner in (self.policy, self.critic) if learner)
        return any(jax.eval_shape(model.initial_memory) is not None for model in models)

    @property
    def made_with(self) -> tuple[tuple[str, object], ...]:
        """The options on which the meaning of the weights depends."""
        names = (name for name in MEANING_OPTIONS if name not in self.unused_options)
        return tuple((name, getattr(self.options, name)) for name in names)


def build_parts(
    options: SomeOptions,
    *,
    needs_values: bool,
    episodes_span_updates: bool,
    on_policy: bool = True,
    steps_per_update: int = 1,
) -> Parts[SomeOptions]:
    """`on_policy`: gradients are taken at the weights that played. Steps are the optimiser's."""
    task = as_task(options.env, options.env_params, options.randomize)
    validation.refuse_idle_draws(task)
    options = options.completed(task.discrete)
    sharding = split_batch(options.mesh, options.num_envs)
    optimizer, critic_optimizer = optimizers.for_policy_and_critic(options, steps_per_update)
    policy = networks.build_policy(options, task, optimizer)
    has_value_head = validation.has_value(task, policy.model, policy.shapes)
    unused = validation.unused_options(options, task, needs_values, has_value_head)
    options.refuse(unused)
    if has_value_head and not needs_values:
        raise ValueError('policy has a value head, which is trained only with baseline="value"')
    has_critic = needs_values and not has_value_head
    critic = networks.build_critic(options, task, critic_optimizer) if has_critic else None

    def example(learner: Learner) -> tuple[Model, PyTree]:
        statistics = normalizers.initial_statistics(options, task).get("observation_stats")
        model = normalizers.with_normalized_observations(learner.model, statistics)
        return model, jax.tree.map(jnp.zeros_like, learner.shapes)

    def make_player(params: PyTree, **settings: Any) -> Player:
        return Player(task, example(policy)[0], params, restarts=episodes_span_updates, **settings)

    learners = {"policy": policy} | ({"critic": critic} if critic else {})
    workload = Workload(
        policy.shapes,
        make_player,
        lambda: {name: example(learner) for name, learner in learners.items()},
        sharding.local_envs,
        not episodes_span_updates,
        on_policy,
    )
    backend, choice = backends.choose(options.backend, options.mesh, workload)
    return Parts(
        options,
        task,
        policy,
        critic,
        has_value_head,
        sharding,
        backend,
        choice,
        episodes_span_updates,
        frozenset(unused),
    )
