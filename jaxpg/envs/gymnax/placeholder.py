"""gymnax's base classes supply a step limit of 1, which nobody means."""

from typing import Any

from gymnax.environments.environment import Environment, EnvParams

from jaxpg.envs.parameters import LIMIT, is_placeholder


def is_inherited(env: Any, params: Any) -> bool:
    """Whether the step limit is still that one."""
    if not (isinstance(params, EnvParams) and is_placeholder(getattr(params, LIMIT))):
        return False
    if type(params) is not EnvParams:
        return next(cls for cls in type(params).__mro__ if LIMIT in vars(cls)) is EnvParams
    while not isinstance(env, Environment | None):
        env = getattr(env, "_env", None)  # where gymnax's wrappers keep what they wrap
    return env is not None and type(env).default_params is Environment.default_params
