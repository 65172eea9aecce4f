"""The settings that name a model and its adapters."""

from typing import Annotated, Literal

from pydantic import Field

from ..fields import Count, Location, Name, Positive, Section, Shorthand, added
from ..paths import ModelName, path_or_name


class Model(Shorthand):
    """A Hugging Face model. One string stands for its `name`. See docs/reference/models.md."""

    name: ModelName
    """A hub id, a folder on disk or in a bucket, or `scratch:WIDTHxLAYERS` for a random Llama. Remote code
    is never run, and a quantised checkpoint is refused."""
    revision: str | None = None
    """A branch, tag or commit on the hub. The default is `main`. Round 0 pins it to a commit."""


class Policy(Model):
    """The policy's model. It also has the settings of any other model."""

    chat_template: ModelName | None = added(None)
    """A Jinja file to use in place of the model's own chat template, or the ready-made `chatml_tools`. The
    exported model has it too."""


class Lora(Section):
    """Low-rank adapters, which are trained in place of the model's own weights.

    See docs/reference/other-methods.md#lora.
    """

    rank: Count = 16
    """The rank of each adapter."""
    alpha: Positive = 32.0
    """An adapter's output is scaled by this number divided by the rank."""
    target_modules: Literal["all-linear"] | Annotated[tuple[Name, ...], Field(min_length=1)] = "all-linear"
    """The names of the layers that get adapters, or `all-linear` for every linear layer but the head."""


ModelOrName = Annotated[Model, Location(path_or_name)]
PolicyOrName = Annotated[Policy, Location(path_or_name)]
