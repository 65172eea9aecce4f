"""What a model's chat template says about calls: how they are written, how they end, and what follows."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ...storage import UserError
from ..core.prompts import Messages
from ..data.rendering import ARGUMENT, CURE, QUESTION, RESULT, Renderer, example_call
from ..data.tool_columns import Schemas, calls_in
from .call_formats import READERS, Message

_STAND_IN = "@special-token-{}-7f3a@"


class ChatFormat:
    """Reads the policy's turns, and writes tools' results."""

    def __init__(self, renderer: Renderer, eos_ids: Sequence[int]) -> None:
        """Raise a `UserError` unless the template writes calls and results."""
        self._renderer, self._tokenizer = renderer, renderer.tokenizer
        renderer.require_calls()
        added = {token.content: number for number, token in self._tokenizer.added_tokens_decoder.items()}
        ends = [
            renderer.conversation([QUESTION, last]).rstrip()
            for last in (example_call("f"), {"role": "assistant", "content": "A reply."})
        ]
        # A turn also stops at the template's own last token, which a base model does not declare.
        own = [added[token] for token in self._special if any(text.endswith(token) for text in ends)]
        self.stop_ids = tuple(dict.fromkeys([*eos_ids, *own]))
        stops = self._tokenizer.convert_ids_to_tokens(
            [each for each in self.stop_ids if each in added.values()]
        )
        self._stop = re.compile("|".join(map(re.escape, stops)) or "(?!)")
        self.after_call([{"role": "tool", "name": "f", "content": RESULT}])

    @cached_property
    def _special(self) -> list[str]:
        tokens = self._tokenizer.added_tokens_decoder.values()
        return sorted((token.content for token in tokens if token.special), key=len, reverse=True)

    def _encode(self, text: str, **options: Any) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **options).input_ids

    def after_call(self, results: Messages) -> list[int]:
        """Return the tokens from the end of a calling turn to the start of the next, with these results.

        They are cut from a made-up exchange, because a template may rewrite earlier turns. A special token's
        text in a result stays text.
        """
        hidden, stand_ins = [], {}
        for result in results:
            content = result["content"]
            for number, token in enumerate(self._special):
                if token in content:
                    stand_ins[_STAND_IN.format(number)] = token
                    content = content.replace(token, _STAND_IN.format(number))
            hidden.append(result | {"content": content})
        # The name is the policy's text, and some templates repeat it.
        names = [re.sub(r"[^\w.-]", "_", result["name"]).replace(ARGUMENT, "_") for result in results]
        hidden = [result | {"name": name} for result, name in zip(hidden, names, strict=True)]
        text = self._renderer.conversation([QUESTION, example_call(names[0]), *hidden], prompts_reply=True)
        end = self._stop.search(text, text.index(ARGUMENT))
        if end is None or (RESULT in results[0]["content"] and end.start() > text.index(RESULT)):
            raise UserError(
                f"The model's chat template does not end a call with one of its special tokens. {CURE}"
            )
        # The stop token is encoded too, since a tokenizer may treat the start of a text differently.
        pieces = re.split(f"({'|'.join(stand_ins) or '(?!)'})", text[end.start() :])
        encoded = (
            self._encode(stand_ins[piece], split_special_tokens=True)
            if piece in stand_ins
            else self._encode(piece)
            for piece in pieces
        )
        return [token for ids in encoded for token in ids][1:]

    def written_turn(self, before: Messages, turn: Message, tools: Schemas | None) -> list[int]:
        """Return the tokens that the policy would sample to say this turn, with the one that ends it."""
        start = self._renderer.conversation(before, tools, prompts_reply=True)
        whole = self._renderer.conversation([*before, turn], tools)
        text = whole[len(os.path.commonprefix([start, whole])) :]  # noqa: RUF071
        end = self._stop.search(text)
        return self._encode(text[: end.end()]) if end else [*self._encode(text), self.stop_ids[0]]

    def _decode(self, ids: Sequence[int]) -> str:
        known = [token for token in ids if token < self._size]  # A model's vocabulary is often padded.
        return self._tokenizer.decode(known, clean_up_tokenization_spaces=False)

    @cached_property
    def _size(self) -> int:
        return len(self._tokenizer)

    @cached_property
    def _reader(self) -> Callable[[str, Schemas], Message]:
        """The reader that gets a call back from what the template writes for it."""
        text = self._decode(self.written_turn([QUESTION], example_call("f"), None)[:-1])
        for reader in READERS:
            with suppress(ValueError):
                if reader(text, []).get("tool_calls") == example_call("f")["tool_calls"]:
                    return reader
        raise UserError(
            f"This model writes a call as {text!r}, which grpo-flow cannot read. Add transformers' "
            "`response_template` to its tokenizer_config.json, or set model.chat_template."
        )

    def require_readable(self) -> None:
        """Raise a `UserError` unless the model's calls can be read."""
        if not getattr(self._tokenizer, "response_template", None):
            self._reader("", [])

    def read_turn(self, before: Sequence[int], ids: Sequence[int], tools: Schemas) -> Message:
        """Return the message of a turn that follows the tokens `before`. An unreadable call is plain text."""
        is_ended = ids[-1] in self.stop_ids
        text = self._decode(ids[:-1] if is_ended else ids)
        with suppress(ValueError, TypeError, LookupError, RecursionError):
            if getattr(self._tokenizer, "response_template", None):
                said = self._tokenizer.parse_response(
                    self._decode(ids), prefix=self._decode(before), tools=tools
                )
            else:
                is_thinking = self._decode(before[-16:]).rstrip().endswith("<think>")
                said = self._reader("<think>" * is_thinking + text, tools)
            calls = said.pop("tool_calls", None)
            # As JSON they keep an argument that is None, and half of a surrogate pair is refused.
            calls = calls and calls_in(json.dumps(calls, ensure_ascii=False).encode().decode())
            message = {"role": "assistant", **said, "content": said.get("content") or ""}
            return message | ({"tool_calls": calls} if calls and is_ended else {})
        return {"role": "assistant", "content": text}

    def example(self, tools: Schemas) -> str:
        """Return a made-up exchange with the first of these tools, as the model would see it."""
        name, parameters = tools[0]["function"]["name"], tools[0]["function"].get("parameters", {})
        call = self.written_turn([QUESTION], example_call(name, parameters.get("properties", ())), tools)
        result = self.after_call([{"role": "tool", "name": name, "content": RESULT}])
        return self._renderer.conversation([QUESTION], tools, prompts_reply=True) + self._decode(
            [*call, *result]
        )
