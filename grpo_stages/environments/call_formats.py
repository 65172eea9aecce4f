"""Reading the calls in a policy's turn, for models whose tokenizer does not say how to.

Each reader takes a turn's text without its last token, and returns the message. It raises a `ValueError` if
the turn has a call that cannot be read.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from ..data.tool_columns import Schemas

Message = dict[str, Any]
_TAGGED = re.compile(r"\n?<tool_call>(.*?)</tool_call>\s*", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def _message(content: str, calls: list[tuple[Any, Any]], **thinking: str) -> Message:
    if not all(isinstance(name, str) for name, _ in calls):
        raise ValueError("a call has no name")
    listed = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    said = {key: text.strip() for key, text in thinking.items() if text.strip()}
    return {"role": "assistant", **said, "content": content} | ({"tool_calls": listed} if calls else {})


def _json_call(text: str) -> tuple[Any, Any]:
    call = json.loads(text)
    if not isinstance(call, dict):
        raise ValueError("a call is no object")
    return call.get("name"), call.get("arguments", call.get("parameters", {}))


def _xml_call(name: str, body: str, tools: Schemas) -> tuple[str, Any]:
    """Read arguments that are written without quotes, by the types that the tool declares."""
    own: Message = next((each["function"] for each in tools if each["function"]["name"] == name), {})
    declared, arguments = own.get("parameters", {}).get("properties", {}), {}
    for key, text in _PARAMETER.findall(body):
        try:
            is_text = declared.get(key, {}).get("type", "string") == "string"
            literal = {"True": "true", "False": "false", "None": "null"}.get(text, text)
            arguments[key] = text if is_text else json.loads(literal)
        except ValueError:
            arguments[key] = text
    return name, arguments


def qwen(text: str, tools: Schemas) -> Message:
    """Read calls between `<tool_call>` tags, as JSON or as `<function=name>` with parameters."""
    is_thought = text.lstrip().startswith("<think>") or "<tool_call>" not in text.partition("</think>")[0]
    thinking, closed, said = (
        text.partition("</think>") if is_thought and "</think>" in text else ("", "", text)
    )
    if "<think>" in said.partition("<tool_call>")[0]:  # A call that the policy only thinks about is not made.
        return _message(text, [])
    calls = [
        _xml_call(found[1], found[2], tools) if (found := _FUNCTION.fullmatch(each)) else _json_call(each)
        for each in _TAGGED.findall(said)
    ]
    content = _TAGGED.sub("", said.lstrip() if closed else said)
    return _message(content, calls, reasoning_content=thinking.strip().removeprefix("<think>"))


def llama3(text: str, tools: Schemas) -> Message:
    """Read a turn that is one JSON object with `name` and `parameters`."""
    bare = text.strip().removeprefix("<|python_tag|>").strip()
    is_call = bare.startswith("{") and '"name"' in bare and re.search('"(parameters|arguments)"', bare)
    return _message("", [_json_call(bare)]) if is_call else _message(text.strip(), [])


def gpt_oss(text: str, tools: Schemas) -> Message:
    """Read gpt-oss's channels. A call names its recipient before or after the channel."""
    thinking, content, calls = "", "", []
    for part in text.split("<|end|>"):
        header, has_header, body = part.rpartition("<|message|>")
        if recipient := re.search(r"to=functions\.([^\s<]+)", header):
            calls.append((recipient[1], json.loads(body)))
        elif has_header and "analysis" in header:
            thinking += body
        else:
            content += body
    return _message(content.strip(), calls, thinking=thinking)


READERS: list[Callable[[str, Schemas], Message]] = [qwen, llama3, gpt_oss]
