"""What runs a function of one sample over a batch: one interface, and one place that chooses."""

from jaxpg.backends.choice import Choice, choose, resolve
from jaxpg.backends.interface import Backend, ModelObjective, Workload

__all__ = ["Backend", "Choice", "ModelObjective", "Workload", "choose", "resolve"]
