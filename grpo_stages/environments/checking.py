"""Finding a run's tools before it starts, and checking that the model can use them."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from ...storage import UserError
from ..config.toolset import Toolset
from ..data.rendering import Renderer
from .chat_format import ChatFormat
from .tool_pool import ToolPool


def with_tools(
    renderer: Renderer, toolset: Toolset | None, eos_ids: Sequence[int], needs_reward: bool
) -> Renderer:
    """Return a renderer that shows the model its tools. With `needs_reward`, nothing else gives a reward."""
    if toolset is None:
        return renderer
    ChatFormat(renderer, eos_ids).require_readable()
    with closing(ToolPool(toolset)) as pool:
        schemas, has_reward = pool.describe()
    if needs_reward and not has_reward:
        raise UserError(f"{toolset.environment} has no `get_reward`. Add that method, or give `rewards`.")
    return replace(renderer, tools=schemas)
