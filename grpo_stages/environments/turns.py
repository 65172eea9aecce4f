"""The loop of a rollout with tools: sample a turn, make its calls, add their results, and sample again.

Sampled tokens are only ever appended. They are decoded to find the calls, and never encoded again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ..core.prompts import Messages
from ..core.rollouts import FinishReason
from ..core.seeds import derive_seed
from ..data.tool_columns import Schemas
from .chat_format import ChatFormat
from .protocols import Result, ToolCall, Tools


@dataclass
class Trajectory:
    """One rollout while it grows. Its lists of numbers have an entry for each token after the prompt."""

    rollout_id: str
    seed: int
    prompt_ids: list[int]
    tools: Schemas
    ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    messages: Messages = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)  # Also those whose result did not fit.
    last_turn: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def append(self, ids: Sequence[int], logprobs: Sequence[float] | None = None) -> None:
        """Add the policy's tokens with their log-probs, or without those the template's."""
        self.ids += ids
        self.mask += [logprobs is not None] * len(ids)
        self.logprobs += [0.0] * len(ids) if logprobs is None else logprobs

    @property
    def open_calls(self) -> list[dict[str, Any]]:
        """The name and the arguments of each call in the last turn."""
        return [call["function"] for call in self.messages[-1].get("tool_calls", ())]


# It takes the trajectories and the turn's number, and returns each one's new tokens and their log-probs.
SampleTurn = Callable[[Sequence[Trajectory], int], list[tuple[list[int], list[float]]]]


def turn_seed(rollout_seed: int, turn: int) -> int:
    """Return the seed of a turn. The first has the rollout's own, as it would without tools."""
    return derive_seed(rollout_seed, turn) if turn else rollout_seed


def _make_calls(calling: Sequence[Trajectory], tools: Tools, turn: int) -> None:
    """Make each rollout's calls in their order, and those of different rollouts side by side."""
    for place in range(max(len(each.open_calls) for each in calling)):
        due = [each for each in calling if place < len(each.open_calls) and not each.finish_reason]
        calls = {}
        for each in due:
            function, number = each.open_calls[place], len(each.calls)
            if any(tool["function"]["name"] == function["name"] for tool in each.tools):
                seed = derive_seed(each.seed, "call", number)
                calls[each.rollout_id] = ToolCall(
                    each.rollout_id, number, function["name"], function["arguments"], seed
                )
        results = dict(zip(calls, tools.call([*calls.values()]), strict=True))
        for each in due:
            name, arguments = (each.open_calls[place][key] for key in ("name", "arguments"))
            text, status = results.get(each.rollout_id) or Result.failed(
                "unknown_tool", f"Tool {name} not found."
            )
            each.calls.append(
                {"turn": turn + 1, "name": name, "arguments": arguments, "result": text, "status": status}
            )
            if status == "long_result" or status == "lost":
                each.finish_reason = status


def _add_results(trajectory: Trajectory, chat: ChatFormat, max_tokens: int) -> None:
    """Append the results of the last turn, or end the rollout if the policy would have no room after them."""
    made = trajectory.calls[-len(trajectory.open_calls) :]
    results = [{"role": "tool", "name": call["name"], "content": call["result"]} for call in made]
    ids = chat.after_call(results)
    if len(trajectory.ids) + len(ids) >= max_tokens:
        trajectory.finish_reason = "length"
    else:
        trajectory.append(ids)
        trajectory.messages += results


def converse(
    trajectories: Sequence[Trajectory],
    chat: ChatFormat,
    sample: SampleTurn,
    tools: Tools,
    max_tokens: int,
    max_turns: int | None,
) -> None:
    """Grow the trajectories until each has a `finish_reason`. `max_tokens` counts the results' tokens too."""
    for turn in count():
        going = [each for each in trajectories if not each.finish_reason]
        if not going:
            return
        for each, (ids, logprobs) in zip(going, sample(going, turn), strict=True):
            each.messages.append(chat.read_turn([*each.prompt_ids, *each.ids], ids, each.tools))
            each.append(ids, logprobs)
            each.last_turn = [] if each.open_calls else ids
            if not each.open_calls:
                each.finish_reason = "stop" if ids[-1] in chat.stop_ids else "length"
            elif turn + 1 == max_turns:
                each.finish_reason = "max_turns"
        if calling := [each for each in going if not each.finish_reason]:
            _make_calls(calling, tools, turn)
        for each in calling:
            if not each.finish_reason:
                _add_results(each, chat, max_tokens)
