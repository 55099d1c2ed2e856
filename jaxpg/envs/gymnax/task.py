"""Makes a task of a gymnax environment, and names the mistakes that people make in writing one."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from jaxpg.envs.gymnax import adapter, parameters, trials
from jaxpg.envs.task import Task


@contextmanager
def _explained(env: Any, params: Any) -> Iterator[None]:
    """Name the cause of errors that come from deep inside an environment, and do not say it."""
    try:
        yield
    except NotImplementedError as error:
        if str(error):
            raise
        method = traceback.extract_tb(error.__traceback__)[-1].name
        advice = "add it"
        if method == "is_terminated":
            advice = (
                "code for gymnax 0.0.x calls it is_terminal. Rename that, and take the time limit "
                "out of it and out of the flag that step_env returns"
            )
        raise TypeError(f"the environment does not define {method}: {advice}") from error
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        if isinstance(error, AttributeError) and error.name == "time":
            raise TypeError(
                "the environment's state has no field time: gymnax compares it with "
                "max_steps_in_episode, so add it and count the steps there"
            ) from error
        if mismatch := parameters.shape_mismatch(env, params):
            raise ValueError(
                f"{mismatch}, and the environment fails with it: give one value, and try several "
                "with jax.vmap or a sweep"
            ) from error
        raise


class GymnaxTask(Task):
    limit_name = f"env_params.{parameters.LIMIT}"

    def __init__(self, env: Any, env_params: Any) -> None:
        params = parameters.bound(env, env_params)
        if not hasattr(params, parameters.LIMIT):
            raise TypeError(f"env_params must have {parameters.LIMIT}, so that episodes end")
        with _explained(env, params):
            super().__init__(adapter.adapted(env, params), env, params)
        trials.refuse_inherited_limit(self)

    @cached_property
    def _gives_final_observation(self) -> bool:
        is_wrapped = isinstance(self.environment, adapter.WrappedGymnax)
        return not is_wrapped or trials.final_observation_is_right(self)

    def check_restarts(self) -> None:
        if not self._gives_final_observation:
            raise ValueError(
                "a2c and ppo bootstrap from info['final_observation'], so the environment's step "
                "must give it, and a wrapper must change it as it changes the observation"
            )
