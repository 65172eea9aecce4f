"""Every setting, with its meaning and default, and how a config is loaded."""

from .fields import Section
from .loading import build_config, load_config, stored_config
from .root import Config
from .runtime import Runtime
from .sections.algorithm import Algorithm
from .sections.data import Data, Source
from .sections.models import Lora, Model
from .sections.optimizer import Optimizer, Sft
from .sections.rewards import Function, Reward
from .sections.safeguards import RewardHacking
