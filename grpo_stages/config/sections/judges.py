"""What a run may ask about its rollouts: one of your functions, a language model, unit tests, or people."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Discriminator, Field, JsonValue, Tag, field_validator

from ..fields import Count, Location, MayChange, Name, NonNegative, Positive, Section, Shorthand, added
from ..inline import INLINE, UNNAMED, as_path, file_of
from ..paths import FunctionPath, function_path
from .sandbox import UnitTests


class CallLimits(Section):
    """Every function and every language-model judge has these settings.

    See docs/reference/rewards.md#failures.
    """

    timeout_seconds: MayChange[Positive] = 120.0
    """The most time that one call may take."""
    memory_mb: MayChange[Annotated[int, Field(ge=128)]] = 4096
    """The most memory that the process which makes the calls may use."""
    on_error: MayChange[Literal["stop", "skip"]] = "stop"
    """What happens if a call keeps failing: `stop` the run, or `skip` the rollout and leave it unscored."""
    retry_seconds: MayChange[NonNegative] = added(60.0)
    """How long to keep retrying a call that fails. Each pause is twice as long as the one before."""
    max_concurrency: MayChange[Count | None] = added(None)
    """The most calls that are under way at once. The default is 8 for a judge, and 64 for a reward function.
    For a function that takes a batch, it is the most rollouts in one call, and has no default."""
    ranks: bool = added(False)
    """Whether it compares the rollouts of a group with each other. If so, it always gets whole groups, and
    its values are compared only within a group."""


class Function(Shorthand, CallLimits):
    """One of your own functions. One string stands for its `path`."""

    path: FunctionPath
    """The function, as `file.py:name` or `module:name`. `file.py` alone means `file.py:compute_score`."""
    kwargs: dict[str, JsonValue] = {}
    """Further arguments that every call is given."""

    @classmethod
    def expand(cls, text: str) -> dict[str, str]:
        """Take the text for the function's path."""
        return {"path": text}

    @property
    def location(self) -> str:
        """The file or module that holds the function."""
        return file_of(self.path if self.path.endswith(".py") else self.path.rpartition(":")[0])

    @property
    def function_name(self) -> str:
        """The function's name in that file or module."""
        return "compute_score" if self.path.endswith(".py") else self.path.rpartition(":")[2]

    @property
    def lasting_name(self) -> str:
        """What a correction of the function keeps. A lambda has no name, so a changed one is new."""
        return self.path if INLINE.match(self.path) and self.function_name == UNNAMED else self.function_name


class LlmJudge(CallLimits):
    """A language model behind an OpenAI-compatible endpoint.

    See docs/reference/judges.md#a-language-model.
    """

    kind: Literal["llm"]
    """The kind of judge."""
    base_url: MayChange[Name]
    """The endpoint, such as `http://127.0.0.1:8000/v1`."""
    model: Name
    """The model's name at that endpoint."""
    rubric: Name
    """What makes a rollout good, in your own words."""
    api_key_env: MayChange[Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")]] = "OPENAI_API_KEY"
    """The name of the environment variable that holds the key. The key itself is never stored."""
    reasons: bool = True
    """Whether the model writes a short reason before its score. The reason is stored with the verdict."""
    response_format: MayChange[Literal["json_schema", "json_object", "text"]] = "json_schema"
    """How the endpoint is asked for JSON. Change it if the endpoint does not take `json_schema`."""
    options: MayChange[dict[str, JsonValue]] = {}
    """Further fields of each request, such as `{temperature: 0, max_tokens: 300}`."""

    @field_validator("base_url")
    @classmethod
    def _is_plain_address(cls, value: str) -> str:
        parts = urlsplit(value)
        if "@" in parts.netloc or parts.query:
            raise ValueError("the run would store this password or query; put the key in `api_key_env`")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"write it as in http://127.0.0.1:8000/v1, not {value!r}")
        return value

    @field_validator("options")
    @classmethod
    def _none_of_ours(cls, value: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if secret := sorted(value.keys() & {"api_key", "headers", "extra_headers"}):
            raise ValueError(
                f"the run would store `{secret[0]}`; put the key in the variable of `api_key_env`"
            )
        if taken := sorted(value.keys() & {"model", "messages", "response_format", "stream", "n"}):
            raise ValueError(f"grpo-flow sets `{taken[0]}`; remove it")
        return value


class HumanJudge(Section):
    """People, who fill in a sheet while the run waits. See docs/reference/judges.md#people."""

    kind: Literal["human"]
    """The kind of judge."""

    @property
    def ranks(self) -> bool:
        """People label each rollout by itself."""
        return False


def _kind(judge: Any) -> Any:
    return judge.get("kind", "function") if isinstance(judge, dict) else getattr(judge, "kind", "function")


def _without_kind(judge: Any) -> Any:
    """Drop `kind: function`, which may be written but is not stored."""
    return {key: judge[key] for key in judge if key != "kind"} if isinstance(judge, dict) else as_path(judge)


Judge = Annotated[
    Annotated[Function, BeforeValidator(_without_kind), Tag("function")]
    | Annotated[LlmJudge, Tag("llm")]
    | Annotated[UnitTests, Tag("unit_tests")]
    | Annotated[HumanJudge, Tag("human")],
    Discriminator(_kind),
    Location(function_path),
]
