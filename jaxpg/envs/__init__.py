"""One view of any gymnax environment: built in, wrapped, or a user's own."""

from jaxpg.envs.parameters import changed
from jaxpg.envs.registry import canonical_id
from jaxpg.envs.task import Task, as_task

__all__ = ["Task", "as_task", "canonical_id", "changed"]
