"""The settings that say where prompts come from, and how they are shown to the model."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, TypeAdapter, field_validator, model_validator

from ..fields import Count, Location, Name, Positive, Section, SettledAt, Shorthand, added
from ..paths import file_path, path_or_name

_HUB_DATASET = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DATA_SUFFIXES = {".jsonl", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".txt", ".gz"}
_NOT_TEMPLATE_VARIABLES = {
    *("messages", "conversation", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "return_assistant_tokens_mask", "strftime_now"),
}
_SHOWN = SettledAt("round-000/prompts")  # The policy has learnt from prompts that are shown so.

Task = Literal[
    "sums", "sums_with_slips", "word_problems", "products", "products_with_calls", "reviews", "blank"
]


class Source(Shorthand):
    """Where rows come from: a `path`, a `dataset` or a `task`. One string stands for a path or a hub id."""

    path: Annotated[Name, Location(file_path)] | None = None
    """A JSONL, JSON, CSV, TSV, XLSX or Parquet file, a pattern such as `data/*.parquet`, a folder of shards,
    or a folder that `save_to_disk` wrote. It may lie in a bucket, as `s3://bucket/prompts.jsonl` does."""
    dataset: Name | None = None
    """The id of a data set on the Hugging Face hub."""
    subset: str | None = None
    """The name of one of that data set's configurations."""
    split: str | None = None
    """The split of a data set or folder. The default is `train` for training, and `test` for evaluation."""
    revision: str | None = None
    """A branch, tag or commit of the data set."""
    encoding: str | None = None
    """The encoding of a text file, such as `utf-8` or `cp932`. By default it is detected."""
    task: Task | None = None
    """A generated task, such as `sums`. See docs/reference/data.md."""
    size: Count | None = None
    """How many of the task's problems to use. The default is all of them."""
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = added(None)
    """Among several training sources, the name under which its figures are shown. By default it is made from
    the path, the id or the task."""
    weight: Positive | None = added(None)
    """Among several training sources, how many prompts it gives for each one from a source of weight 1.
    Without any weights, every prompt is taken equally often."""
    prompt_column: str | None = added(None)
    """For this source, it replaces `data.prompt_column`."""
    answer_column: str | None = added(None)
    """For this source, it replaces `data.answer_column`."""
    prompt_template: str | None = added(None)
    """For this source, it replaces `data.prompt_template`."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except LookupError as error:
            raise ValueError(f"{value!r} is no text encoding; write it as in `utf-8` or `cp932`") from error
        return value

    @classmethod
    def expand(cls, text: str) -> dict[str, str]:
        """Take `owner/name` for a data set on the hub, and anything else for a path."""
        on_hub = _HUB_DATASET.fullmatch(text) and Path(text).suffix.lower() not in _DATA_SUFFIXES
        return {"dataset" if on_hub else "path": text}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if [self.path, self.dataset, self.task].count(None) != 2:
            raise ValueError("give exactly one of `path`, `dataset` and `task`")
        if self.dataset is None and (self.subset or self.revision):
            raise ValueError("`subset` and `revision` go only with `dataset`")
        if self.task is not None and (self.split or self.encoding):
            raise ValueError("a `task` takes only a `size`")
        if self.task is None and self.size is not None:
            raise ValueError("`size` goes only with `task`")
        return self


def _short_name(location: str) -> str:
    """Return the last part of a path that says more than "train": `gsm8k` in gsm8k/train-*.parquet."""
    parts = (
        re.sub(r"[^\w-]+", "_", part.partition(".")[0]).strip("_-") for part in reversed(Path(location).parts)
    )
    return next(
        (part for part in parts if not re.fullmatch(r"(?:train|data|part|shard)?[\d_-]*", part)), "train"
    )


def _source_path(text: str, base: Path) -> str:
    return (file_path if "path" in Source.expand(text) else path_or_name)(text, base)


SourceOrName = Annotated[Source, Location(_source_path)]


class Data(Section):
    """The prompts. See docs/reference/data.md."""

    train: SourceOrName | tuple[SourceOrName, ...]
    """The prompts to train on: one source, or a list of them."""
    test: SourceOrName | None = None
    """The prompts to evaluate on. By default, some of the training prompts are held out."""
    test_sets: dict[Annotated[str, Field(pattern=r"^[a-z0-9_]+$")], SourceOrName] = {}
    """More test sets, under names of lower-case letters, digits and `_`."""
    prompt_column: str | None = None
    """The column that holds the prompt. By default it is found by its name."""
    answer_column: str | None = None
    """The column that holds the reference answer. By default it is found by its name. Here and in
    `prompt_column`, a dot selects a field inside a column, as in `extra_info.answer`."""
    system_prompt: Annotated[str | None, _SHOWN] = None
    """A system message for the prompts that have none."""
    prompt_template: Annotated[str | None, _SHOWN] = None
    """Text with `{prompt}` and any `{column}`, which replaces the last user message."""
    chat_template: Annotated[bool, _SHOWN] = True
    """Whether plain-text prompts go through the model's chat template."""
    chat_template_kwargs: Annotated[dict[str, JsonValue], _SHOWN] = added({})
    """Options of the chat template, such as Qwen3's `{enable_thinking: false}`. An option that the template
    never reads gets a warning."""
    max_prompt_tokens: Count = 1024
    """The most tokens that a prompt may have after templating. Longer prompts are left out."""

    @property
    def train_sources(self) -> dict[str, Source]:
        """The training sources by name. If any has a weight, the others have 1."""
        listed = self.train if isinstance(self.train, tuple) else (self.train,)
        weight = 1.0 if any(each.weight for each in listed) else None
        sources: dict[str, Source] = {}
        for number, source in enumerate(listed, 1):
            name = source.name or source.task or _short_name(source.path or source.dataset or "")
            sources[f"{name}_{number}" if name in sources else name] = source.model_copy(
                update={"weight": source.weight or weight}
            )
        return sources

    @property
    def by_key(self) -> dict[str, Source]:
        """Every source, by its key in the config."""
        listed = enumerate(self.train) if isinstance(self.train, tuple) else ()
        sources: dict[str, Any] = {f"train.{index}": each for index, each in listed} or {"train": self.train}
        sources |= {"test": self.test, **{f"test_sets.{name}": each for name, each in self.test_sets.items()}}
        return {f"data.{key}": source for key, source in sources.items() if isinstance(source, Source)}

    @field_validator("train", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        """Check the value as what it looks like, so that a mistake is not reported once for each form."""
        if not isinstance(value, list | tuple):
            return Source.model_validate(value)
        if not value:
            raise ValueError("give at least one source")
        return TypeAdapter(tuple[Source, ...]).validate_python(value)

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, value: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := sorted(value.keys() & _NOT_TEMPLATE_VARIABLES):
            raise ValueError(f"`{taken[0]}` is set by grpo-flow, and is not a template option; remove it")
        return value
