"""Making groups of rollouts, by sampling them or from replies that came with the prompts."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from ....storage import Artifact, Row
from ...algorithms.means import mean
from ...config import Config, Section, added
from ...core.conversations import transcript
from ...core.prompts import Messages, stored_prompt
from ...core.rollouts import Rollouts
from ...core.seeds import derive_seed
from ...data.prompt_reader import SOLUTION_TURNS
from ...data.prompt_table import PromptTable
from ...engines.protocols import Decoding, Episode, Request, Truncation
from ...environments.protocols import ENVIRONMENT_REWARD
from ..stage import StageContext, Summary
from .conversations import TurnSettings, sample_conversations, written_conversation


class DecodingSettings(Section):
    """The settings that limit which tokens are sampled, and that end a rollout early."""

    top_p: float = added(1.0)
    top_k: int = added(0)
    min_p: float = added(0.0)
    stop: tuple[str, ...] = added(())

    @property
    def truncation(self) -> Truncation | None:
        """The limits on the distribution, or None if it is sampled whole."""
        limits = Truncation(self.min_p, self.top_k, self.top_p)
        return None if limits == Truncation() else limits


class GroupSettings(DecodingSettings):
    """The settings for sampling one prompt's group of rollouts. A temperature of 0 is greedy."""

    group_size: int
    max_new_tokens: int
    temperature: float
    turns: TurnSettings | None = added(None)

    @classmethod
    def of(cls, config: Config, **given: Any) -> Self:
        """Take these settings from a config, except for those that are given."""
        return cls.pick(config.sampling, turns=TurnSettings.of(config), **given)


def _decoding(context: StageContext, groups: GroupSettings, eos_ids: Sequence[int]) -> Decoding:
    truncation = groups.truncation if groups.temperature else None
    text_of = (
        partial(context.pinned.tokenizer.decode, clean_up_tokenization_spaces=False) if groups.stop else None
    )
    return Decoding(
        groups.max_new_tokens, groups.temperature, tuple(eos_ids), truncation, groups.stop, text_of
    )


def blank_groups(
    context: StageContext, prompts: Sequence[Row], sizes: Sequence[int], tag: str, first: int = 0
) -> Rollouts:
    """Return a group of rollouts for each row, with only ids and prompts. They are numbered from `first`."""
    renderer, groups = context.pinned.renderer, Rollouts()
    groups.group_id = [f"{context.address}:{tag}{number}" for number in range(first, first + len(prompts))]
    groups.prompt_id = [row["prompt_id"] for row in prompts]
    shown = [
        (
            stored_prompt(row),
            None if renderer.tools is None else renderer.tools_of(json.loads(row["columns"])),
        )
        for row in prompts
    ]
    groups.prompt_ids = [renderer.ids(*each) for each in shown]
    groups.opens_think = [renderer.opens_think(*each) for each in shown]
    members = [(group, member) for group, size in enumerate(sizes) for member in range(size)]
    batch = groups.take(group for group, _ in members)
    batch.rollout_id = [f"{groups.group_id[group]}.{member}" for group, member in members]
    return batch


def solution_of(row: Row) -> str | Messages | None:
    """Return a row's worked solution, as messages if it calls tools, or else its reference answer."""
    turns = json.loads(row["columns"]).get(SOLUTION_TURNS) if SOLUTION_TURNS in row["columns"] else None
    return turns or row["solution"] or row["answer"]


def given_groups(
    context: StageContext, prompts: Sequence[Row], replies: Sequence[Sequence[str | Messages]]
) -> Rollouts:
    """Make a group of each prompt's given replies. Each ends with an EOS if the context has room for one."""
    model, tokenizer = context.pinned.model.summary, context.pinned.tokenizer
    batch = blank_groups(context, prompts, list(map(len, replies)), "g")
    given = [(row, reply) for row, own in zip(prompts, replies, strict=True) for reply in own]
    has_turns = bool(context.pinned.renderer.tools) or any(isinstance(reply, list) for _, reply in given)
    if has_turns:
        turns = [
            [{"role": "assistant", "content": each}] if isinstance(each, str) else each for _, each in given
        ]
        written = [
            written_conversation(context, row, own) for (row, _), own in zip(given, turns, strict=True)
        ]
        whole = [ids for ids, _ in written]
        batch.completion, batch.messages = list(map(transcript, turns)), list(map(json.dumps, turns))
        batch.reply = [
            "" if "tool_calls" in own[-1] or own[-1]["role"] == "tool" else own[-1]["content"]
            for own in turns
        ]
    else:
        batch.completion = [str(reply) for _, reply in given]
        whole = [
            [*tokenizer(text, add_special_tokens=False).input_ids, *model["eos_ids"][:1]]
            for text in batch.completion
        ]
    rooms = [model["context_length"] - len(ids) for ids in batch.prompt_ids]
    batch.completion_ids = [ids[:room] for ids, room in zip(whole, rooms, strict=True)]
    if has_turns:
        batch.loss_mask = [mask[:room] for (_, mask), room in zip(written, rooms, strict=True)]
    batch.finish_reason = [
        "stop" if len(ids) <= room else "length" for ids, room in zip(whole, rooms, strict=True)
    ]
    return batch


def complete(
    context: StageContext,
    policy: Artifact,
    batch: Rollouts,
    groups: GroupSettings,
    prefixes: Sequence[list[int]] = (),
    is_frozen: bool = False,
) -> None:
    """Sample a completion for each rollout, after its prefix if there are any, and set its columns."""
    prefixes = prefixes or [[]] * len(batch)
    requests = [
        Request([*ids, *prefix], derive_seed(context.seed, rollout_id), groups.max_new_tokens - len(prefix))
        for ids, rollout_id, prefix in zip(batch.prompt_ids, batch.rollout_id, prefixes, strict=True)
    ]
    decoding = _decoding(context, groups, context.pinned.model.summary["eos_ids"])
    completions, digest = context.sampler.complete(context.address, policy, requests, decoding, is_frozen)
    batch.completion_ids = [[*prefix, *each.ids] for prefix, each in zip(prefixes, completions, strict=True)]
    batch.finish_reason = [each.finish_reason for each in completions]
    batch.completion = [
        context.pinned.decode(ids[:-1] if ids[-1] in decoding.eos_ids else ids)
        for ids in batch.completion_ids
    ]
    batch.sampler_logprobs = [each.logprobs for each in completions]  # A prefix has none.
    batch.policy_digest = [digest] * len(batch)


def sample_groups(
    context: StageContext,
    policy: Artifact,
    table: PromptTable,
    prompts: Sequence[Row],
    groups: GroupSettings,
    tag: str = "g",
    is_frozen: bool = False,
) -> Rollouts:
    """Sample a group for each of these rows. The `tag` goes into ids, so a stage uses it once."""
    batch = blank_groups(context, prompts, [groups.group_size] * len(prompts), tag)
    return sample_batch(context, policy, table, batch, groups, is_frozen)


def sample_batch(
    context: StageContext,
    policy: Artifact,
    table: PromptTable,
    batch: Rollouts,
    groups: GroupSettings,
    is_frozen: bool = False,
) -> Rollouts:
    """Return rollouts from `blank_groups` with their completions, or with their conversations."""
    if batch and groups.turns:
        decoding = _decoding(context, groups, context.pinned.chat.stop_ids)
        sample = partial(
            context.sampler.complete, context.address, policy, decoding=decoding, is_frozen=is_frozen
        )
        return sample_conversations(
            context, policy, batch, table, groups.turns, groups.max_new_tokens, sample
        )
    if batch:
        complete(context, policy, batch, groups, is_frozen=is_frozen)
    return batch


def episodes(batch: Rollouts) -> list[Episode]:
    """Return the batch's tokens and masks, which are all that a model is given."""
    return list(map(Episode, batch.prompt_ids, batch.completion_ids, batch.loss_mask))


def length_summary(batch: Rollouts) -> Summary:
    """Return the mean number of the policy's tokens, the share that met a limit, and the use of tools."""
    summary = {
        "mean_length": mean(batch.trained_lengths),
        "truncated": mean(reason != "stop" for reason in batch.finish_reason),
    }
    if not any(batch.tool_calls):
        return summary
    statuses = Counter(call["status"] for calls in batch.tool_calls for call in json.loads(calls or "[]"))
    turns = (sum(each["role"] == "assistant" for each in json.loads(own or "[]")) for own in batch.messages)
    stored = (json.loads(each or "{}").get(ENVIRONMENT_REWARD) for each in batch.environment_rewards)
    if (reward := mean(each[0] for each in stored if each)) is not None:
        summary["environment_reward"] = reward
    return summary | {"mean_turns": mean(turns), "tool_calls": dict(sorted(statuses.items()))}
