"""Calling each of the user's functions on a made-up rollout, so that a fault shows before any sampling."""

from contextlib import closing

from ...storage import UserError
from ..config import Config
from ..config.toolset import Toolset
from ..core.conversations import Conversation, transcript
from ..core.prompts import stored_prompt
from ..data.prompt_set import PromptSet
from ..data.prompt_table import PromptTable
from ..data.rendering import Renderer
from ..environments.tool_pool import ToolPool
from ..rewards.caller import Request
from ..rewards.functions.function_source import functions_of
from ..rewards.functions.user_function import UserFunction
from ..rewards.outputs import RewardInput, RewardValue, TrainerState
from ..rewards.problems import Problem


def _made_up(config: Config, train: PromptSet, renderer: Renderer) -> RewardInput:
    """Return a rollout that answers the first prompt with its worked solution, or its reference answer."""
    table = PromptTable(train.table, train.summary())
    (row,) = table.take([0])
    text = row["solution"] or (
        f"The answer is {row['answer']}." if row["answer"] else "This is a made-up reply."
    )
    ids = renderer.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    output = RewardInput(
        "trial.0", stored_prompt(row), row["answer"], table.columns(row), text, ids, True, False
    )
    if not config.has_tools:
        return output
    messages = [{"role": "assistant", "content": text}]
    return output._replace(
        text=transcript(messages), conversation=Conversation(messages, None, text, len(ids), {})
    )


def trial_calls(config: Config, train: PromptSet, renderer: Renderer) -> dict[str, float | None]:
    """Return each function's value, by its path. One that needs an environment's instance is not called."""
    output, values = _made_up(config, train, renderer), {}
    request = Request(TrainerState(config.seed, 0, config.rounds * config.steps_per_round))
    beside = set()
    if toolset := Toolset.of(config):
        with closing(ToolPool(toolset)) as pool:
            beside = {toolset.functions[name].path for name in pool.start() if name in toolset.functions}
    for function in functions_of(config).values():
        if function.path in beside:
            continue
        shown = output._replace(steps=[output.text] if getattr(function, "per_step", False) else None)
        group = [shown._replace(rollout_id=f"trial.{member}") for member in range(config.sampling.group_size)]
        with closing(UserFunction(function)) as caller:
            ((_, reply),) = caller.attempt(caller.first_calls(group, request)[:1], request)
        value = RewardValue(None, reply.values.text) if isinstance(reply.values, Problem) else reply.values[0]
        if value.error and value.has_failed:
            fault = value.error.partition(", and run the same command")[0].rstrip(".")
            raise UserError(f"On the made-up rollout {output.text[:200]!r}, {function.path} {fault}.")
        values[function.path] = value.number
    return values
