"""Sampling rollouts, and reading their rows."""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat

from ....storage.artifact import Artifact, Row
from ....storage.errors import GrpoFlowError
from ...config.root import Config, Section
from ...core.prompts import stored_prompt
from ...core.seeds import derive_seed
from ...engines.protocols import Completion, Decoding, Episode, Request
from ...engines.sampling.sampler_check import describe_gap, max_gap, sampled_gap
from ..stage import StageContext, Summary


class GroupSettings(Section):
    group_size: int
    max_new_tokens: int
    temperature: float

    @classmethod
    def of(cls, config: Config) -> "GroupSettings":
        return cls(**config.sampling.model_dump(include=set(cls.model_fields)))


def _blank_rollouts(
    context: StageContext, prompts: Sequence[Row], sizes: Iterable[int], tag: str
) -> list[Row]:
    renderer = context.resident.renderer
    rollouts: list[Row] = []
    for number, (row, size) in enumerate(zip(prompts, sizes, strict=False)):
        group = {
            "group_id": f"{context.address}:{tag}{number}",
            "prompt_id": row["prompt_id"],
            "prompt_ids": renderer.ids(stored_prompt(row)),
            "opens_think": renderer.text(stored_prompt(row)).rstrip().endswith("<think>"),
        }
        rollouts += [group | {"rollout_id": f"{group['group_id']}.{member}"} for member in range(size)]
    return rollouts


def given_groups(context: StageContext, prompts: Sequence[Row], texts: Sequence[Sequence[str]]) -> list[Row]:
    """Rows of a rollouts table for replies that no policy sampled, each with an EOS if there is room."""
    model, rollouts = context.resident.model.summary, _blank_rollouts(context, prompts, map(len, texts), "g")
    for row, text in zip(rollouts, chain.from_iterable(texts), strict=True):
        whole = [*context.resident.tokenizer(text, add_special_tokens=False).input_ids, *model["eos_ids"][:1]]
        ids = whole[: model["context_length"] - len(row["prompt_ids"])]
        row |= {
            "completion_ids": ids,
            "completion": text,
            "finish_reason": "stop" if ids == whole else "length",
        }
        row |= {"sampler_logprobs": None, "policy_digest": None}
    return rollouts


def complete(
    context: StageContext,
    policy: Artifact,
    requests: Sequence[Request],
    groups: GroupSettings,
    is_frozen: bool = False,
) -> tuple[list[Completion], str | None]:
    """Sample from a policy. Returns the completions, and the digest of the weights that the sampler held.

    `update` checks the sampler on every step's batch. This checks it where that would come too late: on its
    first use, and for the stages at a round's end.
    """
    resident = context.resident
    sampler = resident.sampler(policy, is_frozen=is_frozen)
    decoding = Decoding(groups.max_new_tokens, groups.temperature, tuple(resident.model.summary["eos_ids"]))
    completions, digest = sampler.sample(requests, decoding), sampler.weights_digest()
    is_due = resident.checked_digest is None or (
        context.address.step is None and resident.checked_digest != digest
    )
    if requests and is_due and (model := resident.sampled_model(policy, is_frozen=is_frozen)):
        gap = sampled_gap(
            model, requests, completions, groups.temperature, context.runtime.learner.token_budget
        )
        if gap > (limit := max_gap(context.runtime.max_logprob_gap, resident.host.describe()["precision"])):
            raise GrpoFlowError(describe_gap(gap, limit, f"{context.address} was not committed."))
        resident.checked_digest = digest
    return completions, digest


def sampled_columns(
    context: StageContext, completion: Completion, digest: str | None, prefix: Sequence[int] = ()
) -> Row:
    """The columns of a rollout that sampling fills. The log-probs are of the tokens after any prefix."""
    ids = [*prefix, *completion.ids]
    return {
        "completion_ids": ids,
        "completion": context.resident.decode(ids[:-1] if completion.finish_reason == "stop" else ids),
        "finish_reason": completion.finish_reason,
        "sampler_logprobs": completion.logprobs,
        "policy_digest": digest,
    }


def sample_groups(
    context: StageContext,
    policy: Artifact,
    prompts: Sequence[Row],
    groups: GroupSettings,
    tag: str = "g",
    is_frozen: bool = False,
) -> list[Row]:
    """Rows of a rollouts table. Ids are unique in the run, given a `tag` that is unique in the stage."""
    if not prompts:
        return []
    rollouts = _blank_rollouts(context, prompts, repeat(groups.group_size), tag)
    requests = [Request(row["prompt_ids"], derive_seed(context.seed, row["rollout_id"])) for row in rollouts]
    completions, digest = complete(context, policy, requests, groups, is_frozen)
    return [
        row | sampled_columns(context, each, digest) for row, each in zip(rollouts, completions, strict=True)
    ]


def by_group(rollouts: Iterable[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rollouts:
        groups.setdefault(row["group_id"], []).append(row)
    return groups


def joined(rollouts: Sequence[Row], *tables: Sequence[Row]) -> list[Row]:
    """The rollouts with other tables' columns, by `rollout_id`. A reward's name never hides a rollout's."""
    rows = {row["rollout_id"]: dict(row) for row in rollouts}
    for table in tables:
        for row in table:
            rows[row["rollout_id"]] = row | rows[row["rollout_id"]]
    return list(rows.values())


def episodes(rollouts: Iterable[Row]) -> list[Episode]:
    return [Episode(row["prompt_ids"], row["completion_ids"]) for row in rollouts]


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are known."""
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def length_summary(rollouts: Sequence[Row]) -> Summary:
    return {
        "mean_length": mean(len(row["completion_ids"]) for row in rollouts),
        "truncated": mean(row["finish_reason"] == "length" for row in rollouts),
    }
