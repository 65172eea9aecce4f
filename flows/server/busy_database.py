"""Repeating a request that Prefect's server refused because its database was busy.

SQLite refuses a write at once if another has come since the transaction's first read. The server then rolls
back and answers 503. Prefect's Python client asks again, but its UI does not, and a submitted form is lost.
"""

import asyncio
import random

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ATTEMPTS = 20
MAX_PAUSE_SECONDS = 1.0


class RepeatWhenBusy:
    """An ASGI middleware that answers 503 only after several tries."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def _is_refused(self, scope: Scope, body: list[Message], receive: Receive, send: Send) -> bool:
        """Pass the request on. Hold back an answer of 503, and say whether that was the answer."""
        unread, status = iter(body), None

        async def receive_again() -> Message:
            return next(unread, None) or await receive()

        async def send_unless_refused(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if status != 503:
                await send(message)

        try:
            await self._app(dict(scope), receive_again, send_unless_refused)
        except Exception:
            if status != 503:  # Starlette raises an error again after its handler has answered.
                raise
        return status == 503

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one request."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        body = [await receive()]
        while body[-1].get("more_body"):
            body.append(await receive())
        for attempt in range(ATTEMPTS):
            if not await self._is_refused(scope, body, receive, send):
                return None
            await asyncio.sleep(random.uniform(0, min(MAX_PAUSE_SECONDS, 0.05 * 2**attempt)))
        return await PlainTextResponse("The database is busy.", 503)(scope, receive, send)
