"""Finding which columns of a data set hold the prompt, the reference answer and the worked solution."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from ...storage import UserError
from ..core.conversations import transcript
from ..core.prompts import Messages, Prompt
from .readers.rows import as_typed, printed_value
from .tool_columns import calls_in

# Each tuple is a tier of column names. A later tier counts only when no name of an earlier one is present.
# If two names of one tier are present, the choice is ambiguous.
PROMPT_NAMES = [
    ("prompt", "question", "problem"),
    ("messages", "query", "instruction", "input", "text"),
    ("conversations", "conversation"),
]
ANSWER_NAMES = [
    ("reward_model.ground_truth",),
    ("answer", "ground_truth", "gold", "final_answer", "expected_answer", "gold_answer"),
    ("solution", "target"),
    ("answers", "golden_answers", "accepted_answers"),
]
SOLUTION_NAMES = [("solution",), ("completion",), ("response",), ("output",)]
_USUAL = {name for tiers in (PROMPT_NAMES, ANSWER_NAMES, SOLUTION_NAMES) for tier in tiers for name in tier}
_PRINTED_MESSAGES = re.compile(r"""\[\s*\{\s*['"](role|content|from|value)['"].*\]\s*$""", re.DOTALL)
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"
)
_ANSWER_LISTS = ("value", "target", "targets", "answers", "aliases", "golden_answers", "text")
Row = dict[str, Any]


class RowError(Exception):
    """A row cannot be used. The message continues a sentence that begins with the row's place."""


def folded(name: str) -> str:
    """Return a column's name in lower case, with `_` between its words."""
    return re.sub(r"[\s-]+", "_", name.strip("\ufeff \t\u00a0").casefold())


def is_column_name(text: str, *chosen: str | None) -> bool:
    """Whether a text is a usual column name or one of `chosen`, ignoring case and the style of spacing."""
    return folded(text) in _USUAL or folded(text) in [folded(name) for name in chosen if name]


def lookup(row: Row, column: str | None) -> Any:
    """Return a row's value in a column, or None if it has none. `a.b` names the field `b` of column `a`."""
    if column is None or column in row:
        return None if column is None else row[column]
    outer, _, inner = column.partition(".")
    return lookup(row[outer], inner) if isinstance(row.get(outer), dict) else None


def _from_sharegpt(message: dict[str, Any]) -> dict[str, Any]:
    speaker = folded(str(message["from"]))
    if (role := _SHAREGPT_ROLES.get(speaker, speaker)) not in ("system", "user", "assistant", "tool"):
        raise RowError(f"has a message from {message['from']!r}. Write `human`, `gpt` or `system` there")
    return {"role": role, "function_call" if speaker == "function_call" else "content": message.get("value")}


def _message(message: Any) -> dict[str, Any]:
    if isinstance(message, dict) and not message.get("role") and message.get("from"):
        message = _from_sharegpt(message)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RowError('has a message with no role. Write each as {"role": "user", "content": "..."}')
    content = message.get("content")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    given, older = message.get("tool_calls"), message.get("function_call")
    message = {key: value for key, value in message.items() if key not in ("tool_calls", "function_call")}
    if (given and given != "[]") or older:
        if (calls := calls_in([older] if older else given)) is None:
            raise RowError('has a tool call with no name. Write each as {"name": ..., "arguments": {...}}')
        message, content = message | {"tool_calls": calls}, content or ""
    elif message["role"] in ("tool", "function"):
        message["role"] = "tool"
        content = (
            content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)
        )
    if not isinstance(content, str):
        raise RowError("has a message whose content is not text. Only text can be trained on")
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


def as_prompt(value: Any) -> Prompt:
    """Convert a cell's value to a prompt: either text or chat messages.

    A spreadsheet's cell may hold the messages as JSON, or as Python printed them.
    """
    if isinstance(value, str):
        if not _PRINTED_MESSAGES.match(value):
            return value
        if isinstance(messages := printed_value(value), list | tuple):
            return as_prompt(list(messages))
        raise RowError("begins like chat messages, but cannot be read as them. Write them as JSON")
    if isinstance(value, list):
        return [_message(message) for message in value]
    if isinstance(value, dict):
        raise RowError("has an object as its prompt. Give text or a list of messages")
    return as_typed(value) or ""


class Columns:
    """The columns found in a data set's first rows. `where` names the data set in messages."""

    def __init__(self, rows: Sequence[Row], where: str) -> None:
        self.where, self.first = where, rows[0]
        self.names = list(dict.fromkeys(name for row in rows for name in row))
        nested = ((name, value) for row in rows for name, value in row.items() if isinstance(value, dict))
        fields = (f"{name}.{field}" for name, value in nested for field in value)
        self._folded = {name: folded(name) for name in (*self.names, *fields)}

    def __str__(self) -> str:
        return f"{self.where} has the columns {', '.join(map(repr, self.names))}"

    def _is_made_from_the_others(self, found: list[str]) -> bool:
        """Whether the `prompt` column seems to be built from the other columns that were found.

        TRL scripts often map `question` to `prompt`, and leave `question` in the data set.
        """
        prompt = self.first.get("prompt")
        others = [self.first.get(name) for name in found if name != "prompt"]
        if isinstance(prompt, str):
            return all(isinstance(other, str) and other in prompt and other != prompt for other in others)
        return isinstance(prompt, list)

    def pick(
        self, tiers: Sequence[Sequence[str]], chosen: str | None = None, setting: str = ""
    ) -> str | None:
        """Return the column `chosen`, or else the one in the first tier that matches, or else None.

        `setting` is the config key by which the user chooses. If it is given, an ambiguous match raises
        `UserError`. A `chosen` column that does not exist always does.
        """
        if chosen in self._folded:
            return chosen
        for tier in [[folded(chosen)]] if chosen else tiers:
            found = [name for name, plain in self._folded.items() if plain in tier]
            if len(found) > 1 and "prompt" in found and self._is_made_from_the_others(found):
                return "prompt"
            if len(found) > 1 and setting:
                raise UserError(
                    f"{self.where} has {' and '.join(map(repr, found))}. Pick one with {setting}."
                )
            if found:
                return found[0]
        if chosen:
            raise UserError(f"{self}, but not {chosen!r}. Set {setting} to one of them.")
        return None


class ColumnRoles(NamedTuple):
    """The names of the columns that hold the prompt, the reference answer and the worked solution."""

    prompt: str
    answer: str | None
    solution: str | None

    @classmethod
    def of(
        cls, columns: Columns, prompt_column: str | None, answer_column: str | None, needs_gold: bool
    ) -> "ColumnRoles":
        """Pick the columns, preferring those that the config names.

        Raises `UserError` if there is no prompt column, or no answer column when `needs_gold` is true.
        """
        prompt = columns.pick(PROMPT_NAMES, prompt_column, "data.prompt_column")
        if prompt is None:
            raise UserError(
                f"{columns}. Pick the prompt with data.prompt_column, and any answer with data.answer_column."
            )
        answer = columns.pick(ANSWER_NAMES, answer_column, "data.answer_column")
        if answer is None and needs_gold:
            raise UserError(
                f"{columns}, and none is a reference answer. Pick one with data.answer_column, or use "
                "`rewards` that need none (a function, length or format) and a `judge` for any reward model."
            )
        return cls(prompt, answer, columns.pick(SOLUTION_NAMES))

    def read(self, row: Row, has_tools: bool = False) -> tuple[Prompt, str | None, str | Messages | None]:
        """Return a row's prompt, its reference answer as it was written, and its worked solution.

        The solution is None if it would come from the same column as the reference answer. It is messages
        if it calls tools. With `has_tools`, a conversation's solution is all after the user's last message.
        """
        value = lookup(row, self.prompt)
        if value is None and self.prompt.partition(".")[0] not in row and self.prompt not in row:
            raise RowError(
                f"has no {self.prompt!r}, only {', '.join(map(repr, row))}. Give every row the same keys"
            )
        prompt, answer = as_prompt(value), _gold(lookup(row, self.answer))
        system = row.get("system") if folded(self.prompt) == "conversations" else None  # This is ShareGPT's.
        if (
            isinstance(prompt, list)
            and isinstance(system, str)
            and system.strip()
            and all(each["role"] != "system" for each in prompt)
        ):
            prompt = [{"role": "system", "content": system}, *prompt]
        solution = lookup(row, self.solution)
        replying = ("assistant", "tool") if has_tools else ("assistant",)
        may_have_reply = folded(self.prompt) != "prompt"
        if may_have_reply and isinstance(prompt, list) and prompt and prompt[-1]["role"] in replying:
            roles = [message["role"] for message in prompt]
            start = len(roles) - roles[::-1].index("user") if has_tools and "user" in roles else -1
            prompt, solution = prompt[:start], prompt[start:]  # A conversation's last reply is the solution.
        return prompt, answer, None if self.solution == self.answer is not None else reply_of(solution)


def _gold(value: Any) -> str | None:
    """Return a reference answer as text. Several accepted answers become a JSON list of texts."""
    if isinstance(value, str) and re.match(r"""\[['"]|\{['"]\w+['"]: """, value):
        # NumPy, and so pandas, prints a list without commas.
        listed = printed_value(re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", value))
        return _gold(listed) if isinstance(listed, list | dict) else value
    if isinstance(value, dict):
        found = (value[key] for key in _ANSWER_LISTS if value.get(key))
        listed = [each for own in found for each in (own if isinstance(own, list) else [own])]
        value = list(dict.fromkeys(map(as_typed, listed))) or value
    return None if value == [] else as_typed(value)


def reply_of(value: Any) -> str | Messages | None:
    """Return the reply in a cell. Among messages it is the last, or with calls all after the user's last."""
    if isinstance(value, str) and "tool_calls" in value and _PRINTED_MESSAGES.match(value):
        value = as_prompt(value)
    if not (isinstance(value, list) and value and isinstance(value[-1], dict)):
        return as_typed(value)
    replying = takewhile(lambda each: each["role"] in ("assistant", "tool"), map(_message, reversed(value)))
    turns = list(replying)[::-1]
    if not any("tool_calls" in turn for turn in turns):
        return _message(value[-1])["content"]
    for before, turn in pairwise([{"role": "user"}, *turns]):
        if turn["role"] == "tool" and before["role"] != "tool" and "tool_calls" not in before:
            raise RowError("has a tool's result that follows no call. Add the call")
    return turns


def reply_text(value: Any) -> str | None:
    """Return the reply in a cell as text, which is a transcript if it calls tools."""
    reply = reply_of(value)
    return transcript(reply) if isinstance(reply, list) else reply
