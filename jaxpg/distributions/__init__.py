"""What a policy's actions are drawn from: a protocol, and three distributions that follow it."""

from jaxpg.distributions.categorical import Categorical
from jaxpg.distributions.gaussian import Gaussian
from jaxpg.distributions.multi_categorical import MultiCategorical
from jaxpg.distributions.protocol import Distribution

__all__ = ["Categorical", "Distribution", "Gaussian", "MultiCategorical"]
