"""Sampling rollouts that call tools, and turning conversations that came with the prompts into rollouts."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Self

from ....storage import Artifact, Row, UserError
from ...config import Config, Section
from ...config.toolset import Toolset
from ...core.conversations import transcript, with_observation
from ...core.log import log
from ...core.prompts import Messages, Prompt, as_messages, stored_prompt
from ...core.rollouts import Rollouts
from ...core.seeds import derive_seed
from ...data.prompt_table import PromptTable
from ...data.tool_columns import Schemas
from ...engines.protocols import Completion, Request
from ...environments.protocols import Start
from ...environments.turns import Trajectory, converse, turn_seed
from ...rewards.functions.function_source import toolset_sources
from ..stage import StageContext
from .judging import reward_inputs, trainer_state

Sample = Callable[[list[Request]], tuple[list[Completion], str | None]]


class TurnSettings(Section):
    """The settings on which rollouts with tools depend."""

    max_turns: int | None
    max_result_characters: int
    sources: dict[str, str]  # The name and the file's hash of each piece of the user's code that runs.
    kwargs: dict[str, dict[str, Any]]  # Those of the functions that may run beside the environment.
    steps_per_round: int
    repeats_tasks: bool  # An environment draws the same task whenever it gets the same row.

    @classmethod
    def of(cls, config: Config, repeats_tasks: bool = False) -> Self | None:
        """Take these settings from a config. Return None if it has no tools."""
        if (toolset := Toolset.of(config)) is None:
            return None
        return cls.pick(
            config,
            config.sampling,
            config.tool_calls,
            sources=toolset_sources(toolset),
            kwargs={name: function.kwargs for name, function in toolset.functions.items()},
            repeats_tasks=repeats_tasks,
        )


def _fitting(
    context: StageContext, prompt: Prompt, observation: str | None, tools: Schemas | None
) -> str | None:
    """Cut the end off an observation until the prompt is within its limit."""
    whole, limit = observation, context.pinned.longest_prompt
    while (
        observation
        and (size := len(context.pinned.renderer.ids(with_observation(prompt, observation), tools))) > limit
    ):
        observation = observation[: min(len(observation) - 1, len(observation) * limit // size)]
    if whole and observation != whole:
        log.warning(
            "%s: the text that the environment's `reset` returned was cut from %d characters to %d, "
            "to fit data.max_prompt_tokens.",
            context.address,
            len(whole),
            len(observation or ""),
        )
    return observation


def _begin(
    context: StageContext, policy: Artifact, batch: Rollouts, table: PromptTable, repeats_tasks: bool
) -> list[Trajectory]:
    """Reset each rollout's environment, and set the batch's prompts with what that adds to them."""
    renderer, rows = context.pinned.renderer, table.by_id(batch.prompt_id)
    prompts = [stored_prompt(rows[prompt_id]) for prompt_id in batch.prompt_id]
    columns = [table.columns(rows[prompt_id]) for prompt_id in batch.prompt_id]
    tools, starts = list(map(renderer.tools_of, columns)), []
    for index, row in enumerate(columns):
        name = renderer.environment_of(row)
        given = {key: value for key, value in row.items() if not (name and key == "environment")}
        # A group shares the seed, so that an environment which draws its task gives them all the same one.
        task = (batch.prompt_id[index],) if repeats_tasks else (context.seed, batch.group_id[index])
        starts.append(
            Start(
                batch.rollout_id[index],
                name,
                {"prompt": as_messages(prompts[index])} | given,
                derive_seed(*task),
            )
        )
    observations = context.tools.begin(policy.id, starts)
    batch.observation = [_fitting(context, *each) for each in zip(prompts, observations, tools, strict=True)]
    shown = list(zip(map(with_observation, prompts, batch.observation), tools, strict=True))
    batch.prompt_ids = [renderer.ids(*each) for each in shown]
    batch.opens_think = [renderer.opens_think(*each) for each in shown]
    is_one_task = len(set(batch.group_id)) > 2 and all(ids == batch.prompt_ids[0] for ids in batch.prompt_ids)
    if is_one_task and any(observations) and context.address.step == 1:
        log.warning(
            "Every group has the same prompt. Each rollout gets a new instance of the environment, so its "
            "`reset` must draw a task at random, or read it from the row."
        )
    return [
        Trajectory(name, derive_seed(context.seed, name), ids, own or [])
        for name, ids, own in zip(batch.rollout_id, batch.prompt_ids, tools, strict=True)
    ]


def require_same_function(rollouts: Artifact, name: str, source: str, kwargs: dict[str, Any]) -> None:
    """Check that a reward which was stored with these rollouts came from the function that is asked for."""
    then = TurnSettings.model_validate(rollouts.manifest.settings["groups"]["turns"])
    cure = f"It needs the environment, so it runs only while sampling. To apply it, rerun {rollouts.address}."
    if (then.sources[name].partition("@")[0], then.kwargs[name]) != (source.partition("@")[0], kwargs):
        raise UserError(f"The reward {name} is not the one that was stored with these rollouts. {cure}")
    if then.sources[name] != source:
        log.warning("The file of %s has changed, and its stored values are used. %s", name, cure)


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

    steps = context.steps_done(settings.steps_per_round) - (context.address.stage == "sample")
    progress, parts = trainer_state(context, steps), []
    size = context.tools.max_rollouts or len(whole)
    for start in range(0, len(whole), size):
        batch = whole.take(range(start, min(start + size, len(whole))))
        trajectories = _begin(context, policy, batch, table, settings.repeats_tasks)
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
