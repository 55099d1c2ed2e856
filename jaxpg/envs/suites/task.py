"""Makes a task of a suite's environment."""

from collections.abc import Iterator
from typing import Any

from jaxtyping import PyTree

from jaxpg.envs import parameters
from jaxpg.envs.suites import loading
from jaxpg.envs.task import Task
from jaxpg.envs.time_limit import TimeLimit


class SuiteTask(Task):
    def __init__(self, suite: str, env: Any, default_params: Any, env_params: Any) -> None:
        self.suite, self._adapter = suite, loading.adapter(suite)
        self.limit_field = self._adapter.limit_field
        params = parameters.bound(default_params, env_params)
        super().__init__(lambda x: TimeLimit(self._adapter(env, x)), env, params, default_params)

    def pictures(self, states: list[PyTree]) -> Iterator[Any]:
        return self._adapter(self.env, self.params).pictures([x.state for x in states])
