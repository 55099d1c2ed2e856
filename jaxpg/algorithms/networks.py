"""Builds the policy and the critic that the options ask for."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg.algorithms import validation
from jaxpg.envs import spaces
from jaxpg.envs.task import Task
from jaxpg.models import MLP, RNN, Model, convolutions, modules
from jaxpg.models.policy import as_policy
from jaxpg.options import Options


class Learner(NamedTuple):
    """A policy or a critic, with what trains it."""

    network: Any  # as the user calls it
    model: Model  # as jaxpg does
    shapes: PyTree  # of its parameters
    optimizer: Any


def initial_params(model: Model, key: Array, task: Task) -> PyTree:
    return model.init(key, jax.tree.map(jnp.zeros_like, task.observation_shape))


def _learner(
    name: str, module: Any, as_model: Callable[[Any], Model], task: Task, optimizer: Any
) -> Learner:
    is_linen_like = hasattr(module, "init") and hasattr(module, "apply")
    is_ready = (is_linen_like or modules.is_model(module)) and not isinstance(module, type)
    network = module if is_ready else modules.NNXNetwork(name, module)
    model = as_model(network)
    try:
        shapes = jax.eval_shape(lambda: initial_params(model, jax.random.key(0), task))
        if isinstance(network, nn.Module) and (extra := set(shapes) - {"params"}):
            raise modules.stateful_error(name, ", ".join(sorted(extra)))
        validation.check_memory(name, task, model, shapes)
    except flax.errors.InvalidRngError as error:
        raise modules.stateful_error(name, "random keys") from error
    except TypeError as error:
        raise TypeError(
            f"{name} could not be called on one observation, {task.observation_shape}. A recurrent "
            f"module takes (carry, observation), and has Flax's initialize_carry ({error})"
        ) from error
    return Learner(network, model, shapes, optimizer)


def _mlp(options: Options, task: Task, outputs: int, **fields: Any) -> MLP:
    if any(task.encodings.categories):
        fields["categories"] = task.encodings.categories
    if options.scale_observations and not options.normalize_observations:
        fields |= task.encodings.scaling()
    if options.encoder == "cnn":
        shapes = [leaf.shape for leaf in jax.tree.leaves(task.observation_shape)]
        if not any(map(convolutions.is_picture, shapes)):
            raise ValueError(
                'encoder="cnn" needs a picture or a grid, (height, width) or (height, width, '
                f"channels) and at least 3 by 3, but the observation has the shapes {shapes}"
            )
        fields |= {"encoder": options.encoder, "channels": options.channels}
    kind = MLP if options.memory == "none" else partial(RNN, memory=options.memory)
    return kind(outputs, options.hidden, options.activation, options.weight_init, **fields)


def _policy_mlp(options: Options, task: Task) -> MLP:
    gaussian = {} if task.discrete else {"initial_std": options.initial_std}
    if gaussian and options.scale_actions:
        units = spaces.center_and_half_width(task.action_space)
        gaussian["action_center"], gaussian["action_scale"] = units
    return _mlp(options, task, task.action_size, value_head=options.shared_trunk, **gaussian)


def build_policy(options: Options, task: Task, optimizer: Any) -> Learner:
    module = _policy_mlp(options, task) if options.policy is None else options.policy
    masks = task.discrete and options.mask_actions
    as_model = partial(
        as_policy, observation_shape=task.observation_shape, parts=task.parts, masks=masks
    )
    policy = _learner("policy", module, as_model, task, optimizer)
    validation.check_policy(task, policy.model, policy.shapes)
    return policy


def build_critic(options: Options, task: Task, optimizer: Any) -> Learner:
    module = _mlp(options, task, 1, output_gain=1.0) if options.critic is None else options.critic
    as_model = partial(modules.as_critic, observation_shape=task.observation_shape)
    critic = _learner("critic", module, as_model, task, optimizer)
    if not validation.has_value(task, critic.model, critic.shapes):
        raise ValueError("critic must predict a value")
    return critic
