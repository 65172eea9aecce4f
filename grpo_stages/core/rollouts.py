"""`Rollouts`, the batch that sampling, scoring, advantages and losses all take."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, Generic, Literal, TypeVar

import pyarrow as pa

from ...storage.artifact import Artifact, Draft
from ...storage.catalog import CONVERSATION_COLUMNS, FLAG, LOGPROBS, NUMBER, NUMBERS, TEXT, TOKEN_IDS
from ...storage.schemas import SCHEMAS, arrow_type

T = TypeVar("T")
FinishReason = Literal["stop", "length", "max_turns", "long_result", "lost"]


def _by_name(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return dict(zip(table.column_names, table.columns, strict=True))


class Column(Generic[T]):
    """A column of `Rollouts`. It is read and assigned as a list, with one value for each rollout."""

    is_optional = False

    def __init__(self, kind: str) -> None:
        self._type = arrow_type(kind)

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, batch: "Rollouts", _: type) -> list[T]:
        if self._name not in batch._lists:
            if len(batch) and not (self.is_optional or self._name in batch.table.column_names):
                raise AttributeError(f"This batch has no column `{self._name}` yet.")
            batch._lists[self._name] = batch._array(self._name, self._type).to_pylist()
        return batch._lists[self._name]

    def __set__(self, batch: "Rollouts", values: Sequence[T]) -> None:
        if batch.table.num_columns and len(values) != len(batch):
            raise ValueError(f"`{self._name}` has {len(values)} values for {len(batch)} rollouts.")
        batch.table = pa.table(_by_name(batch.table) | {self._name: pa.array(values, self._type)})
        batch._lists.pop(self._name, None)


class OptionalColumn(Column[T | None]):
    """A column whose values may be None. If a batch lacks the column, every value reads as None."""

    is_optional = True


class Rollouts:
    """A batch of rollouts, held as Arrow columns. Each stage adds columns, under the names that it stores.

    A rollout's list of numbers has one entry for each completion token, unless its comment says otherwise.
    """

    # From sampling.
    rollout_id = Column[str](TEXT)
    group_id = Column[str](TEXT)
    prompt_id = Column[str](TEXT)
    prompt = Column[str](TEXT)  # Only where the prompt may not be one of the run's own.
    is_chat = Column[bool](FLAG)
    prompt_ids = Column[list[int]](TOKEN_IDS)
    opens_think = Column[bool](FLAG)  # The prompt ends with `<think>`.
    completion_ids = Column[list[int]](TOKEN_IDS)
    completion = Column[str](TEXT)
    finish_reason = Column[FinishReason](TEXT)
    loss_mask = OptionalColumn[list[bool]]("list of bool")  # True where the policy sampled. None is all true.
    sampler_logprobs = OptionalColumn[list[float]](LOGPROBS)  # None for a reply from the data set.
    policy_digest = OptionalColumn[str](TEXT)
    test_set = Column[str](TEXT)
    # From tools. `completion` is then the transcript of the whole conversation.
    messages = OptionalColumn[str](TEXT)  # JSON: the messages after the prompt.
    reply = OptionalColumn[str](TEXT)  # The policy's last turn, if that is no call.
    tool_calls = OptionalColumn[str](TEXT)  # JSON: each call, with its result and status.
    observation = OptionalColumn[str](TEXT)  # What the environment added to the prompt.
    environment_rewards = OptionalColumn[str](TEXT)  # JSON: the rewards that needed the environment.
    # From scoring.
    label = OptionalColumn[float](NUMBER)  # The verifier's grade.
    correct = OptionalColumn[bool](FLAG)
    label_error = OptionalColumn[str](TEXT)
    score = OptionalColumn[float](NUMBER)  # The score from reward models alone.
    reward = OptionalColumn[float](NUMBER)
    step_ends = OptionalColumn[list[int]](TOKEN_IDS)  # For each reasoning step, the index of its last token.
    step_rewards = OptionalColumn[list[float | None]](NUMBERS)  # One for each reasoning step.
    is_random = Column[bool](FLAG)  # It was chosen for the judge at random.
    question = OptionalColumn[str](TEXT)  # A hash of what the judge was shown.
    # From the reference, and from PPO's old policy and critic.
    reference_logprobs = OptionalColumn[list[float]](LOGPROBS)
    reference_is_policy = OptionalColumn[bool](FLAG)  # Then the loss takes π_old for it, free of rounding.
    old_logprobs = OptionalColumn[list[float]](LOGPROBS)
    values = OptionalColumn[list[float]](LOGPROBS)
    # From the advantage stage.
    over_baseline = Column[float](NUMBER)  # The reward minus the batch's mean reward.
    advantages = Column[list[float]](NUMBERS)
    kept = Column[bool](FLAG)  # Whether the update trains on it.
    pair_id = OptionalColumn[str](TEXT)
    returns = OptionalColumn[list[float]](NUMBERS)

    def __init__(self, table: pa.Table | None = None) -> None:
        self.table = pa.table({}) if table is None else table
        self._lists: dict[str, list[Any]] = {}  # The columns that have been read.

    def __len__(self) -> int:
        return self.table.num_rows

    def _array(self, name: str, kind: pa.DataType) -> pa.ChunkedArray:
        array = self.table[name] if name in self.table.column_names else pa.nulls(len(self))
        return array.cast(kind)

    @staticmethod
    def read(artifact: Artifact, name: str = "rollouts", columns: Sequence[str] | None = None) -> "Rollouts":
        """Read an artifact's table of rollouts, or some of its columns. Tokens come with their turns."""
        if columns and "completion_ids" in columns:
            columns = [*columns, *CONVERSATION_COLUMNS]  # Arrow passes over those that a table lacks.
        return Rollouts(artifact.table(name, columns))

    @staticmethod
    def of_rows(rows: Sequence[dict[str, Any]]) -> "Rollouts":
        """Make a batch from a dict for each rollout."""
        return Rollouts(pa.Table.from_pylist(list(rows)))

    def write(self, draft: Draft, name: str) -> None:
        """Write the batch as the table `name`, with the columns that `storage/catalog.py` lists for it."""
        schema = SCHEMAS[draft.stage][name]
        if "completion_ids" in schema.names and "messages" in self.table.column_names:
            schema = pa.schema(
                [*schema, *((key, arrow_type(kind)) for key, kind in CONVERSATION_COLUMNS.items())]
            )
        columns = [self._array(field.name, field.type) for field in schema]
        draft.write_arrow(name, pa.table(columns, schema=schema).combine_chunks())

    @staticmethod
    def concat(batches: Sequence["Rollouts"]) -> "Rollouts":
        """Put batches one after another. A column that one of them lacks is None there."""
        tables = [batch.table for batch in batches] or [pa.table({})]
        return Rollouts(pa.concat_tables(tables, promote_options="default"))

    def take(self, indices: Iterable[int]) -> "Rollouts":
        """Return the rollouts at these indices, in that order."""
        return Rollouts(self.table.take(pa.array(indices, pa.int64())))

    def where(self, flags: Iterable[object]) -> "Rollouts":
        """Return the rollouts whose flag is true."""
        return self.take(compress(range(len(self)), flags))

    def by_id(self, rollout_ids: Sequence[str]) -> "Rollouts":
        """Return the rollouts with these ids, in that order."""
        places = {rollout_id: index for index, rollout_id in enumerate(self.rollout_id)}
        return self.take([places[rollout_id] for rollout_id in rollout_ids])

    def join(self, artifact: Artifact, name: str, columns: Sequence[str] | None = None) -> "Rollouts":
        """Return this batch with the columns of a table that has a row for each of its rollouts."""
        other = Rollouts.read(artifact, name, columns and ["rollout_id", *columns])
        return Rollouts(pa.table(_by_name(self.table) | _by_name(other.by_id(self.rollout_id).table)))

    def groups(self) -> list["Rollouts"]:
        """Split the batch into its groups, in the order in which they first appear."""
        members: dict[str, list[int]] = {}
        for index, group_id in enumerate(self.group_id):
            members.setdefault(group_id, []).append(index)
        return [self.take(indices) for indices in members.values()]

    @property
    def masks(self) -> list[list[bool]]:
        """The loss mask of each rollout. It is all true for a rollout that has no `loss_mask`."""
        pairs = zip(self.loss_mask, self.completion_ids, strict=True)
        return [mask or [True] * len(ids) for mask, ids in pairs]

    @property
    def trained_lengths(self) -> list[int]:
        """How many tokens of each rollout the loss counts."""
        return [sum(mask) for mask in self.masks]

    def trained(self, column: Sequence[Sequence[T] | None]) -> list[list[T]]:
        """Keep the entries of a per-token column that the loss counts."""
        return [list(compress(values or (), mask)) for values, mask in zip(column, self.masks, strict=True)]

    def on_all_tokens(self, trained: Iterable[Iterable[float]]) -> list[list[float]]:
        """Do the reverse of `trained`, and give each masked token a 0."""
        pairs = zip(map(iter, trained), self.masks, strict=True)
        return [[next(values) if counts else 0.0 for counts in mask] for values, mask in pairs]

    @property
    def steps(self) -> list[list[tuple[int, float | None]]]:
        """Each rollout's reasoning steps, as (last token's index, reward). Empty without step rewards."""
        pairs = zip(self.step_ends, self.step_rewards, strict=True)
        return [list(zip(ends or (), rewards or (), strict=True)) for ends, rewards in pairs]
