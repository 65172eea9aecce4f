"""Turning a prompt into the token ids that the sampler, the reference model and the learner all share."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any, Self

from jinja2 import TemplateError

from ...storage import UserError, first_line
from ..config import Data
from ..core.prompts import Messages, Prompt, as_messages, as_text
from ..core.tokenizing import dated_template
from .columns import Row, RowError
from .tool_columns import Schemas, schemas_in

ARGUMENT, RESULT = "an_example_argument", "an_example_result"  # They can be found in what a template writes.
QUESTION = {"role": "user", "content": "A question."}
CURE = (
    "Set model.chat_template to a template that does. For a model with <|im_start|>, such as SmolLM2, "
    "you can use the ready-made `chatml_tools`."
)


def example_call(name: str, parameters: Iterable[str] = ("text",)) -> dict[str, Any]:
    """Return a made-up message that calls a tool."""
    function = {"name": name, "arguments": dict.fromkeys(parameters, ARGUMENT)}
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


@dataclass(frozen=True)
class Renderer:
    """Applies the system prompt, the chat template and the tokenizer to prompts."""

    tokenizer: Any
    system_prompt: str | None
    chat_template: bool  # Whether plain-text prompts go through the chat template. Messages always do.
    today: date  # Some templates write the date, which must not change during a run.
    variables: Mapping[str, Any] = field(default_factory=dict)  # Options of the template.
    # The run's tools, by the name of their environment. With None, a `tools` column is not read either.
    tools: Mapping[str, Schemas] | None = field(default_factory=dict)

    @classmethod
    def of(cls, tokenizer: Any, data: Data, today: date) -> Self:
        """Build a renderer from the config's `data` section."""
        return cls(tokenizer, data.system_prompt, data.chat_template, today, data.chat_template_kwargs)

    def unread_variables(self) -> Iterator[str]:
        """Yield a warning for each option that the chat template never reads, such as a misspelt one."""
        template = self.tokenizer.get_chat_template() if self.tokenizer.chat_template else ""
        for name in self.variables:
            if not re.search(rf"\b{re.escape(name)}\b", template):
                yield f"data.chat_template_kwargs has `{name}`, which no chat template of this model reads."

    @cached_property
    def _template(self) -> str:
        return dated_template(self.tokenizer, self.today)

    def _is_templated(self, prompt: Prompt) -> bool:
        return bool(self.tokenizer.chat_template) and (self.chat_template or not isinstance(prompt, str))

    def environment_of(self, row: Row) -> str:
        """Return the name of a row's environment, which is empty unless the run has several."""
        if not self.tools or "" in self.tools:
            return ""
        if not isinstance(name := row.get("environment"), str) or name not in self.tools:
            raise RowError(f"has the `environment` {name!r}. Give one of: {', '.join(self.tools)}")
        return name

    def tools_of(self, row: Row) -> Schemas | None:
        """Return the tools that a row is shown: those in its `tools` column, or else the run's."""
        if self.tools is None:
            return None
        own = self.tools.get(self.environment_of(row))
        return schemas_in(row.get("tools")) or own or None

    def _with_system_prompt(self, messages: Messages) -> Messages:
        is_missing = self.system_prompt is not None and messages[0]["role"] != "system"
        return [{"role": "system", "content": self.system_prompt}, *messages] if is_missing else messages

    def conversation(
        self,
        messages: Messages,
        tools: Schemas | None = None,
        *,
        prompts_reply: bool = False,
        is_begun: bool = False,
    ) -> str:
        """Apply the chat template. It can end with the start of a reply, or leave the last message open."""
        messages = self._with_system_prompt(messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=prompts_reply,
                continue_final_message=is_begun,
                chat_template=self._template,
                **{**self.variables, **({"tools": tools} if tools else {})},
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise UserError(
                f"The model's chat template rejects a prompt with the roles {[m['role'] for m in messages]}: "
                f"{first_line(error)}. Change the messages, data.system_prompt or data.chat_template_kwargs."
            ) from error

    @cached_property
    def _writes_calls(self) -> bool:
        exchange = [QUESTION, example_call("f"), {"role": "tool", "name": "f", "content": RESULT}]
        with suppress(UserError):
            written = self.conversation(exchange, prompts_reply=True) if self.tokenizer.chat_template else ""
            return ARGUMENT in written and RESULT in written
        return False

    def require_calls(self) -> None:
        """Raise a `UserError` unless the chat template writes tool calls and their results."""
        if not self._writes_calls:
            raise UserError(
                f"The model has no chat template that writes tool calls and their results. {CURE}"
            )

    def text(self, prompt: Prompt, tools: Schemas | None = None) -> str:
        """Return the prompt as the model sees it.

        If the last message is the assistant's, the chat template leaves it open for the model to continue.
        """
        messages = as_messages(prompt)
        if not self._is_templated(prompt):
            return as_text(self._with_system_prompt(messages))
        is_begun = messages[-1]["role"] == "assistant"
        return self.conversation(messages, tools, prompts_reply=not is_begun, is_begun=is_begun)

    def opens_think(self, prompt: Prompt, tools: Schemas | None = None) -> bool:
        """Say whether the rendered prompt ends inside a `<think>`."""
        return self.text(prompt, tools).rstrip().endswith("<think>")

    def ids(self, prompt: Prompt, tools: Schemas | None = None) -> list[int]:
        """Return the token ids of the rendered prompt."""
        # A chat template writes its own BOS, and the tokenizer would add a second.
        special = not self._is_templated(prompt)
        return self.tokenizer(self.text(prompt, tools), add_special_tokens=special, verbose=False).input_ids
