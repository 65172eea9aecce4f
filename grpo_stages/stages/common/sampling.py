"""Making groups of rollouts, by sampling them or from replies that came with the prompts."""

from collections.abc import Sequence
from itertools import chain

from ....storage import Artifact, Row
from ...algorithms.means import mean
from ...config import Section
from ...core.prompts import stored_prompt
from ...core.rollouts import Rollouts
from ...core.seeds import derive_seed
from ...engines.protocols import Decoding, Episode, Request
from ..stage import StageContext, Summary


class GroupSettings(Section):
    """The settings for sampling one prompt's group of rollouts. A temperature of 0 is greedy."""

    group_size: int
    max_new_tokens: int
    temperature: float


def _blank_groups(context: StageContext, prompts: Sequence[Row], sizes: Sequence[int], tag: str) -> Rollouts:
    renderer, groups = context.pinned.renderer, Rollouts()
    groups.group_id = [f"{context.address}:{tag}{number}" for number in range(len(prompts))]
    groups.prompt_id = [row["prompt_id"] for row in prompts]
    groups.prompt_ids = [renderer.ids(stored_prompt(row)) for row in prompts]
    groups.opens_think = [renderer.text(stored_prompt(row)).rstrip().endswith("<think>") for row in prompts]
    members = [(group, member) for group, size in enumerate(sizes) for member in range(size)]
    batch = groups.take(group for group, _ in members)
    batch.rollout_id = [f"{groups.group_id[group]}.{member}" for group, member in members]
    return batch


def given_groups(context: StageContext, prompts: Sequence[Row], texts: Sequence[Sequence[str]]) -> Rollouts:
    """Make a group of each prompt's given replies. Each ends with an EOS if the context has room for one."""
    model, tokenizer = context.pinned.model.summary, context.pinned.tokenizer
    batch = _blank_groups(context, prompts, list(map(len, texts)), "g")
    batch.completion = list(chain.from_iterable(texts))
    whole = [
        [*tokenizer(text, add_special_tokens=False).input_ids, *model["eos_ids"][:1]]
        for text in batch.completion
    ]
    rooms = [model["context_length"] - len(ids) for ids in batch.prompt_ids]
    batch.completion_ids = [ids[:room] for ids, room in zip(whole, rooms, strict=True)]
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
    decoding = Decoding(
        groups.max_new_tokens, groups.temperature, tuple(context.pinned.model.summary["eos_ids"])
    )
    completions, digest = context.sampler.complete(context.address, policy, requests, decoding, is_frozen)
    batch.completion_ids = [[*prefix, *each.ids] for prefix, each in zip(prefixes, completions, strict=True)]
    batch.finish_reason = [each.finish_reason for each in completions]
    batch.completion = [
        context.pinned.decode(ids[:-1] if reason == "stop" else ids)
        for ids, reason in zip(batch.completion_ids, batch.finish_reason, strict=True)
    ]
    batch.sampler_logprobs = [each.logprobs for each in completions]  # A prefix has none.
    batch.policy_digest = [digest] * len(batch)


def sample_groups(
    context: StageContext,
    policy: Artifact,
    prompts: Sequence[Row],
    groups: GroupSettings,
    tag: str = "g",
    is_frozen: bool = False,
) -> Rollouts:
    """Sample a group for each prompt. The `tag` must be unique in the stage, because it goes into ids."""
    batch = _blank_groups(context, prompts, [groups.group_size] * len(prompts), tag)
    if batch:
        complete(context, policy, batch, groups, is_frozen=is_frozen)
    return batch


def episodes(batch: Rollouts) -> list[Episode]:
    """Return the batch's tokens and masks, which are all that a model is given."""
    return list(map(Episode, batch.prompt_ids, batch.completion_ids, batch.loss_mask))


def length_summary(batch: Rollouts) -> Summary:
    """Return the mean length of the completions, and the share that were cut off."""
    return {
        "mean_length": mean(map(len, batch.completion_ids)),
        "truncated": mean(reason == "length" for reason in batch.finish_reason),
    }
