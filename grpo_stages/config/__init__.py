"""Every setting, with its meaning and default, and how a config is loaded."""

from .fields import Section, added
from .history import ConfigHistory
from .loading import build_config, load_config, stored_config
from .root import Config
from .runtime import Runtime
from .sections.algorithm import Algorithm
from .sections.data import Data, Source
from .sections.judges import CallLimits, Function, HumanJudge, Judge, LlmJudge
from .sections.labels import Labels
from .sections.models import Lora, Model
from .sections.optimizer import Optimizer, Sft
from .sections.rewards import Reward
from .sections.safeguards import RewardHacking
from .sections.sandbox import CodeLimits, UnitTests
from .sections.speed import Curriculum
