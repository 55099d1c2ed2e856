"""Makes a task of a gymnax environment, and names the mistakes that people make in writing one."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from jaxpg.envs import parameters
from jaxpg.envs.gymnax import adapter, legacy, trials
from jaxpg.envs.task import Task


@contextmanager
def _explained(default: Any, params: Any) -> Iterator[None]:
    """Name the cause of errors that come from deep inside an environment, and do not say it."""
    try:
        yield
    except NotImplementedError as error:
        if str(error):
            raise
        method = traceback.extract_tb(error.__traceback__)[-1].name
        raise TypeError(f"the environment does not define {method}: add it") from error
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        if mismatch := parameters.shape_mismatch(default, params):
            raise ValueError(
                f"{mismatch}, and the environment fails with it: give one value, and try several "
                "with jax.vmap or a sweep"
            ) from error
        raise


class GymnaxTask(Task):
    limit_field = parameters.LIMIT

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


def of_any_version(env: Any, env_params: Any) -> Task:
    """Under gymnax 1's interface, or else under that of 0.0.x."""
    default = getattr(env, "default_params", None)
    params = parameters.bound(default, env_params)
    adapters: list[Any] = [] if legacy.is_evident(env, params) else [adapter.adapted]
    adapters += [partial(legacy.adapted, values=count) for count in (5, 6)]
    with _explained(default, params):
        for adapted in adapters:
            try:
                task = GymnaxTask(partial(adapted, env), env, params, default)
                break
            except Exception as error:
                if adapted is adapters[-1] or not legacy.is_symptom(error):
                    raise
    trials.refuse_inherited_limit(task)
    return task
