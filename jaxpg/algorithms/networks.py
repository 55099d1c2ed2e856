"""Builds the policy and critic that the options ask for, and checks that they fit the task."""

from typing import Any

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxpg import policies
from jaxpg.distributions import Categorical, Gaussian
from jaxpg.envs import Task
from jaxpg.options import GAUSSIAN_OPTIONS, MLP_OPTIONS, Options


class NNXNetwork:
    """An NNX module behind `init` and `apply`. Training starts from the weights that it holds."""

    def __init__(self, name: str, module: Any) -> None:
        from flax import nnx  # slow to import, and rarely needed

        if not isinstance(module, nnx.Module):
            raise TypeError(f"{name} must be an instance of a Flax module, not {module!r:.80}")
        graph, params, *others = nnx.split(module, nnx.Param, ...)
        if jax.tree.leaves(others):
            raise _stateful(name, "variables that are not nnx.Param")
        self._graph, self._params, self._merge = graph, nnx.to_pure_dict(params), nnx.merge

    def init(self, key: Array, observation: PyTree) -> PyTree:
        return self._params

    def apply(self, params: PyTree, observation: PyTree) -> Any:
        return self._merge(self._graph, params)(observation)


def _stateful(name: str, what: str) -> ValueError:
    return ValueError(
        f"{name} has mutable state ({what}), which jaxpg does not carry: it must be a pure "
        "function of one observation, with no BatchNorm, dropout or recurrence"
    )


def initial_params(network: Any, key: Array, task: Task) -> PyTree:
    return network.init(key, jax.tree.map(jnp.zeros_like, task.shapes[0]))


def _checked(name: str, module: Any, task: Task) -> tuple[Any, PyTree]:
    """The module with `init` and `apply`, and the shapes of its parameters."""
    is_ready = hasattr(module, "init") and hasattr(module, "apply") and not isinstance(module, type)
    network = module if is_ready else NNXNetwork(name, module)
    try:
        shapes = jax.eval_shape(lambda: initial_params(network, jax.random.key(0), task))
        if isinstance(network, nn.Module) and (extra := set(shapes) - {"params"}):
            raise _stateful(name, ", ".join(sorted(extra)))
        jax.eval_shape(network.apply, shapes, task.shapes[0])
    except flax.errors.InvalidRngError as error:
        raise _stateful(name, "random keys") from error
    except TypeError as error:
        raise TypeError(
            f"{name} could not be called on one observation, {task.shapes[0]}; recurrent "
            f"modules are not supported ({error})"
        ) from error
    return network, shapes


def _scaling(options: Options, task: Task) -> dict[str, Any]:
    """The fields that make the MLP bring large observations near one, if there are any."""
    if options.normalize_observations:
        return {}
    fields = {"pixels": task.pixels} if any(task.pixels) else {}
    has_logs = any(bases is not None for bases in task.log_bases)
    return fields | ({"log_bases": task.log_bases} if has_logs else {})


def unused_options(options: Options, task: Task, has_critic: bool) -> dict[str, str]:
    """The options of the built-in networks that have no effect here, each with the reason."""
    unused: dict[str, str] = {}
    if task.discrete or options.policy is not None:
        reason = "except on the built-in MLP with continuous actions"
        unused |= dict.fromkeys(GAUSSIAN_OPTIONS, reason)
    if options.policy is not None and (options.critic is not None or not has_critic):
        unused |= dict.fromkeys(MLP_OPTIONS, "on your own network")
    elif not _scaling(options, task):
        unused["scale_observations"] = "except on large observations that are not normalised"
    return unused


def _mlp(options: Options, task: Task, outputs: int, **gaussian: Any) -> policies.MLP:
    categories = task.categories if any(task.categories) else ()
    scaling = _scaling(options, task) if options.scale_observations else {}
    layout = {name: getattr(options, name) for name in ("hidden", "activation", "weight_init")}
    return policies.MLP(outputs, categories=categories, **layout, **scaling, **gaussian)


def _policy_mlp(options: Options, task: Task) -> policies.MLP:
    gaussian = {} if task.discrete else {"initial_std": options.initial_std}
    if gaussian and options.scale_actions:
        gaussian["action_center"], gaussian["action_scale"] = task.action_units
    return _mlp(options, task, task.action_size, **gaussian)


def build_policy(options: Options, task: Task) -> tuple[Any, PyTree]:
    module = _policy_mlp(options, task) if options.policy is None else options.policy
    policy, shapes = _checked("policy", module, task)
    output = jax.eval_shape(
        lambda *args: policies.distribution(policy, *args), shapes, task.shapes[0]
    )
    size = task.action_size
    if task.discrete:
        wanted = f"{size} logits, of shape ({size},)"
        fits = isinstance(output, Categorical) and getattr(output.logits, "shape", 0) == (size,)
    else:
        wanted = f"a jaxpg.Gaussian whose mean has shape ({size},)"
        fits = (
            isinstance(output, Gaussian)
            and output.mean.shape == (size,)
            and output.log_std.shape in ((), (1,), (size,))
        )
    if not fits:
        found = output.logits if isinstance(output, Categorical) else output
        raise ValueError(
            f"policy output does not fit the action space {task.action_space}: it must return "
            f"{wanted}, but gave {jax.tree.map(lambda x: x.shape, found)}"
        )
    return policy, shapes


def build_critic(options: Options, task: Task) -> tuple[Any, PyTree]:
    module = _mlp(options, task, 1) if options.critic is None else options.critic
    critic, shapes = _checked("critic", module, task)
    jax.eval_shape(lambda *args: policies.value(critic, *args), shapes, task.shapes[0])
    return critic, shapes
