"""Finds the options that have no effect, and the networks that do not fit their task."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg.backends.lanes import program
from jaxpg.distributions import Distribution, Gaussian, MultiCategorical
from jaxpg.distributions.noise import BuiltIn
from jaxpg.envs.randomized import RandomizedTask
from jaxpg.envs.task import Task
from jaxpg.masks import action_mask
from jaxpg.models import Model
from jaxpg.options import GAUSSIAN_OPTIONS, MLP_OPTIONS, OPTIMIZER_OPTIONS, TRUNK_OPTIONS, Options

_CRITIC_OPTIONS = "critic", "critic_learning_rate"


def unused_options(
    options: Options, task: Task, needs_values: bool, has_value_head: bool
) -> dict[str, str]:
    """Each with the reason."""
    unused: dict[str, str] = {}
    if task.discrete or options.policy is not None:
        reason = "except on the built-in MLP with continuous actions"
        unused |= dict.fromkeys(GAUSSIAN_OPTIONS, reason)
    if options.encoder != "cnn":
        unused["channels"] = 'without encoder="cnn"'
    has_critic = needs_values and not has_value_head
    if options.policy is not None and (options.critic is not None or not has_critic):
        unused |= dict.fromkeys(MLP_OPTIONS, "on your own network")
    elif options.normalize_observations or not task.encodings.scaling():
        unused["scale_observations"] = "except on large observations that are not normalised"
    if not task.discrete or jax.eval_shape(action_mask, task.observation_shape) is None:
        unused["mask_actions"] = "except on discrete actions, with an action_mask to observe"
    if options.optimizer is not None:
        unused |= dict.fromkeys(OPTIMIZER_OPTIONS, "on your own optimizer: set it there")
    if has_value_head:
        unused |= dict.fromkeys(_CRITIC_OPTIONS, "with a shared trunk, whose head is the critic")
    else:
        unused["value_coef"] = "without a shared trunk"
        unused["shared_trunk"] = "on your own policy, unless that returns (output, value)"
    if not needs_values:
        unused |= dict.fromkeys(_CRITIC_OPTIONS + TRUNK_OPTIONS, 'without baseline="value"')
    if options.normalize_observations and all(task.encodings.categories):
        unused["normalize_observations"] = "on Discrete observations"
    return unused


def refuse_idle_draws(task: Task) -> None:
    """Raise if a parameter is given a range, and the environment never reads it."""
    if not (isinstance(task, RandomizedTask) and task.ranges):
        return

    def reset_and_step(drawn: PyTree, key: Array, action: Array) -> PyTree:
        observation, state = (nominal := task.nominal_with(drawn)).reset(key)
        return observation, nominal.step(key, state, action)

    drawn, key = task.state_shape.drawn, jax.eval_shape(jax.random.key, 0)
    traced = program.trace(reset_and_step, drawn, key, task.action_shape)
    for name, slot in zip(sorted(drawn), traced.inputs, strict=False):
        if not (traced.has_effects or traced.downstream([slot]).intersection(traced.outputs)):
            raise ValueError(
                f"randomize has no effect on {name}, which the environment never reads: draw the "
                "parameters that it works out from it, with a function"
            )


def _misfit(task: Task, wanted: str, found: Any) -> ValueError:
    return ValueError(
        f"policy output does not fit the action space {task.action_space}: it must return "
        f"{wanted}, but gave {jax.tree.map(jnp.shape, found)}"
    )


def _check_built_in(task: Task, choices: BuiltIn) -> None:
    size, found = task.action_size, getattr(choices, "logits", choices)
    if task.parts:
        shapes = [jnp.shape(x) for x in jax.tree.leaves(found)]
        if not isinstance(choices, MultiCategorical) or shapes != [(n,) for n in task.parts]:
            raise _misfit(task, f"{size} logits, or a vector for each part: {task.parts}", found)
    elif task.discrete:
        if getattr(found, "shape", None) != (size,):
            raise _misfit(task, f"{size} logits, of shape ({size},)", found)
    elif not (
        isinstance(choices, Gaussian)
        and choices.mean.shape == (size,)
        and choices.log_std.shape in ((), (1,), (size,))
    ):
        raise _misfit(task, f"a jaxpg.Gaussian whose mean has shape ({size},)", found)


def _check_own(task: Task, choices: Distribution, key: Array) -> None:
    action, name = task.action_shape, type(choices).__name__
    results = {
        "sample": (choices.sample(key), action.shape),
        "mode": (choices.mode(), action.shape),
        "log_prob": (choices.log_prob(jnp.zeros_like(action)), ()),
        "entropy": (choices.entropy(), ()),
    }
    for method, (found, shape) in results.items():
        if jnp.shape(found) != shape:
            raise ValueError(
                f"{name}.{method} must give the shape {shape} for the action space "
                f"{task.action_space}, not {jnp.shape(found)}"
            )
    if task.discrete and jnp.issubdtype(jnp.result_type(results["sample"][0]), jnp.floating):
        raise ValueError(f"{name}.sample must give an integer for a Discrete action space")


def _prediction(task: Task, model: Model, shapes: PyTree, part: str) -> Any:
    def predict(params: PyTree, observation: PyTree) -> Any:
        return getattr(model.predict(params, model.initial_memory(), observation), part)

    return jax.eval_shape(predict, shapes, task.observation_shape)


def check_memory(name: str, task: Task, model: Model, shapes: PyTree) -> None:
    both = jax.eval_shape(model.initial_memory), _prediction(task, model, shapes, "memory")
    first, later = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x) for x in both)
    if first != later:
        raise ValueError(f"{name}'s memory starts as {first}, but after a step it is {later}")


def has_value(task: Task, model: Model, shapes: PyTree) -> bool:
    value = _prediction(task, model, shapes, "value")
    if value is not None and value.shape != ():
        raise ValueError(f"a value must have the shape (), not {value.shape}")
    return value is not None


def check_policy(task: Task, model: Model, shapes: PyTree) -> None:
    def check(params: PyTree, observation: PyTree, key: Array) -> None:
        choices: Any = model.predict(params, model.initial_memory(), observation).distribution
        for method in "sample", "log_prob", "entropy", "mode":
            if not hasattr(choices, method):
                name = type(choices).__name__
                raise TypeError(
                    f"policy must predict a jaxpg.Distribution, but {name} has no {method}"
                )
        if jax.tree_util.all_leaves([choices]):
            raise TypeError(
                f"{type(choices).__name__} must be a pytree, as a flax.struct.PyTreeNode is"
            )
        if isinstance(choices, BuiltIn):
            _check_built_in(task, choices)
        else:
            _check_own(task, choices, key)

    jax.eval_shape(check, shapes, task.observation_shape, jax.eval_shape(jax.random.key, 0))
