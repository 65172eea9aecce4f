"""Sampling rollouts that call tools, and turning conversations that came with the prompts into rollouts."""

import json
from collections.abc import Callable, Sequence
from typing import Self

from ....storage import Artifact, Row, UserError
from ...config import Config, Section
from ...config.toolset import Toolset
from ...core.conversations import transcript, with_observation
from ...core.prompts import Messages, as_messages, stored_prompt
from ...core.rollouts import Rollouts
from ...core.seeds import derive_seed
from ...data.prompt_table import PromptTable
from ...engines.protocols import Completion, Request
from ...environments.protocols import Start
from ...environments.turns import Trajectory, converse, turn_seed
from ...rewards.functions.function_source import toolset_sources
from ...rewards.outputs import TrainerState
from ..stage import StageContext
from .judging import reward_inputs

Sample = Callable[[list[Request]], tuple[list[Completion], str | None]]


class TurnSettings(Section):
    """The settings on which rollouts with tools depend."""

    max_turns: int | None
    max_result_characters: int
    sources: dict[str, str]  # The name and the file's hash of each piece of the user's code that runs.
    steps_per_round: int

    @classmethod
    def of(cls, config: Config) -> Self | None:
        """Take these settings from a config. Return None if it has no tools."""
        if (toolset := Toolset.of(config)) is None:
            return None
        return cls.pick(config, config.sampling, config.tool_calls, sources=toolset_sources(toolset))


def _begin(context: StageContext, policy: Artifact, batch: Rollouts, table: PromptTable) -> list[Trajectory]:
    """Reset each rollout's environment, and set the batch's prompts with what that adds to them."""
    renderer, rows = context.pinned.renderer, table.by_id(batch.prompt_id)
    prompts = [stored_prompt(rows[prompt_id]) for prompt_id in batch.prompt_id]
    columns = [table.columns(rows[prompt_id]) for prompt_id in batch.prompt_id]
    starts = []
    for rollout_id, group_id, prompt, row in zip(
        batch.rollout_id, batch.group_id, prompts, columns, strict=True
    ):
        name = renderer.environment_of(row)
        given = {key: value for key, value in row.items() if not (name and key == "environment")}
        # A group shares the seed, so that an environment which draws its task gives them all the same one.
        starts.append(
            Start(
                rollout_id, name, {"prompt": as_messages(prompt)} | given, derive_seed(context.seed, group_id)
            )
        )
    batch.observation = context.tools.begin(policy.id, starts)
    trajectories, opens_think = [], []
    for start, prompt, row, observation in zip(starts, prompts, columns, batch.observation, strict=True):
        messages, tools = with_observation(prompt, observation), renderer.tools_of(row)
        ids = renderer.ids(messages, tools)
        if len(ids) > context.pinned.longest_prompt:
            raise UserError(
                f"With what the environment's reset adds, the prompt of {start.rollout_id} has {len(ids)} "
                "tokens. Shorten that, or start a run with a higher data.max_prompt_tokens."
            )
        trajectories.append(
            Trajectory(start.rollout_id, derive_seed(context.seed, start.rollout_id), ids, tools or [])
        )
        opens_think.append(renderer.text(messages, tools).rstrip().endswith("<think>"))
    batch.prompt_ids, batch.opens_think = [each.prompt_ids for each in trajectories], opens_think
    return trajectories


def _store(context: StageContext, batch: Rollouts, trajectories: Sequence[Trajectory]) -> None:
    batch.completion_ids = [each.ids for each in trajectories]
    batch.loss_mask = [each.mask for each in trajectories]
    batch.sampler_logprobs = [each.logprobs for each in trajectories]
    batch.finish_reason = [each.finish_reason or "stop" for each in trajectories]
    batch.messages = [json.dumps(each.messages) for each in trajectories]
    batch.tool_calls = [json.dumps(each.calls) for each in trajectories]
    batch.completion = list(map(transcript, (each.messages for each in trajectories), batch.observation))
    batch.reply = [
        context.pinned.decode(each.last_turn[:-1] if each.finish_reason == "stop" else each.last_turn)
        for each in trajectories
    ]


def sample_conversations(
    context: StageContext,
    policy: Artifact,
    whole: Rollouts,
    table: PromptTable,
    settings: TurnSettings,
    max_tokens: int,
    sample: Sample,
) -> Rollouts:
    """Return the batch with a whole conversation for each rollout, and the rewards of its environment."""
    digests: list[str | None] = []

    def sample_turn(going: Sequence[Trajectory], turn: int) -> list[tuple[list[int], list[float]]]:
        completions, digest = sample(
            [
                Request([*each.prompt_ids, *each.ids], turn_seed(each.seed, turn), max_tokens - len(each.ids))
                for each in going
            ]
        )
        digests.append(digest)
        return [(each.ids, each.logprobs) for each in completions]

    steps = context.address.steps_done(settings.steps_per_round) - (context.address.stage == "sample")
    progress, parts = TrainerState(context.seed, steps, context.runtime.planned_steps), []
    size = context.tools.max_rollouts or len(whole)
    for start in range(0, len(whole), size):
        batch = whole.take(range(start, min(start + size, len(whole))))
        trajectories = _begin(context, policy, batch, table)
        converse(
            trajectories, context.pinned.chat, sample_turn, context.tools, max_tokens, settings.max_turns
        )
        _store(context, batch, trajectories)
        batch.policy_digest = [digests[-1]] * len(batch)
        batch.environment_rewards = list(
            map(json.dumps, context.tools.finish(reward_inputs(batch, table), progress))
        )
        parts.append(batch)
    return Rollouts.concat(parts)


def written_conversation(context: StageContext, row: Row, turns: Messages) -> tuple[list[int], list[bool]]:
    """Return the tokens of a given conversation as the policy would have sampled it, and its loss mask."""
    chat, before = context.pinned.chat, as_messages(stored_prompt(row))
    tools = context.pinned.renderer.tools_of(json.loads(row["columns"]))
    trajectory = Trajectory("", 0, [], [])
    results: Messages = []
    for number, message in enumerate(turns):
        if message["role"] == "assistant":
            trajectory.append(chat.after_call(results) if results else [])
            ids, results = chat.written_turn([*before, *turns[:number]], message, tools), []
            trajectory.append(ids, [0.0] * len(ids))
            names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        else:
            results.append({"name": names[min(len(results), len(names) - 1)]} | message)
    return trajectory.ids, trajectory.mask
