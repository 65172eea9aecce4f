"""The code that runs inside a worker: it sends chat requests through the `openai` client."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from ..concurrent_calls import as_they_finish
from ..problems import Problem

_client: Any
_key_variable: str
_BUSY_CODES = (408, 409, 429)
_CURES = {
    401: "Put a valid key in the environment variable {variable}",
    402: "Check your account with the endpoint",
    403: "Check what the key in {variable} may use",
    404: "Check `base_url`, which usually ends in /v1, and `model`",
}


class Answer(NamedTuple):
    """A model's reply, and the tokens that it cost."""

    text: str
    finish_reason: str | None
    input_tokens: int
    output_tokens: int


def connect(base_url: str, key_variable: str) -> None:
    """Make the client. It sends nothing yet. A local server may need no key."""
    import openai

    global _client, _key_variable
    key, _key_variable = os.environ.get(key_variable, "").strip() or "none", key_variable
    _client = openai.AsyncOpenAI(base_url=base_url, api_key=key, max_retries=0, timeout=None)


def _without_key(text: str) -> str:
    key = os.environ.get(_key_variable, "").strip()
    return text.replace(key, "[the key]") if key else text


def _refusal(error: Any) -> Problem:
    code, said = error.status_code, " ".join(_without_key(error.response.text).split())[:300]
    text = f"answered {code} ({said})"
    if code in _CURES:
        cure = _CURES[code].format(variable=_key_variable)
        return Problem(f"{text}. {cure}, and run the same command again.", "refused")
    wait = error.response.headers.get("retry-after", "")
    may_pass = code in _BUSY_CODES or code >= 500
    return Problem(text, "passing" if may_pass else "lasting", float(wait) if wait.isdecimal() else 0.0)


async def _ask(model: str, options: dict[str, Any], body: dict[str, Any]) -> Answer | Problem:
    import openai

    try:
        reply = await _client.chat.completions.create(model=model, extra_body=options, **body)
        choice, usage = reply.choices[0], reply.usage
        tokens = (int(getattr(usage, name, None) or 0) for name in ("prompt_tokens", "completion_tokens"))
        return Answer(_without_key(choice.message.content or ""), choice.finish_reason, *tokens)
    except openai.APIStatusError as error:
        return _refusal(error)
    except openai.APIConnectionError as error:
        return Problem(f"could not be reached ({_without_key(str(error.__cause__ or error))})", "passing")
    except (ValueError, LookupError, AttributeError, TypeError):
        return Problem("sent something that is no chat completion", "passing")


def ask_each(
    model: str, options: dict[str, Any], bodies: list[dict[str, Any]], limit: int, seconds: float
) -> Iterator[tuple[int, Answer | Problem]]:
    """Send the requests, `limit` at a time, and yield each one's index and result as it arrives."""
    yield from as_they_finish([partial(_ask, model, options, body) for body in bodies], limit, seconds)
