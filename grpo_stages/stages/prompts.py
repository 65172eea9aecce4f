"""Pin the train and test prompts, and any preference pairs, by copying them into the run."""

import json
from datetime import date
from pathlib import Path

from ...storage import Artifact, UserError
from ..config import Config, Data, Section, Source, added
from ..config.toolset import Toolset
from ..core.log import log
from ..data.local_files import contents_digest
from ..data.preference_pairs import read_pairs
from ..data.prompt_needs import PromptNeeds
from ..data.prompt_sets import load_prompt_sets
from ..data.rendering import Renderer
from ..environments.checking import with_tools
from ..rewards.rules import ANSWER_CHECKS
from .stage import Stage, StageContext, Summary


class Settings(Section):
    """The settings of the `prompts` stage. `pairs` are the reward model's preference pairs."""

    data: Data
    needs: PromptNeeds
    pairs: Source | None
    toolset: Toolset | None = added(None)
    needs_environment_reward: bool = added(False)


def settings(config: Config) -> Settings:
    """Take this stage's settings from the config."""
    pairs = config.reward_model.pairs if config.reward_model else None
    return Settings(
        data=config.data,
        needs=PromptNeeds.of(config),
        pairs=pairs,
        toolset=Toolset.pick(config, limits=config.tool_calls) if config.has_tools else None,
        needs_environment_reward=all(reward.kind == "environment" for reward in config.rewards),
    )


def run(context: StageContext, settings: Settings, *, model: Artifact) -> Summary:
    """Load and check the prompt sets, and write a table for each. Record the date and the tools."""
    data = settings.data
    renderer = Renderer.of(context.pinned.tokenizer, data, date.today())
    renderer = with_tools(
        renderer, settings.toolset, model.summary["eos_ids"], settings.needs_environment_reward
    )
    sets = load_prompt_sets(
        data, settings.needs, renderer, model.summary["context_length"], ANSWER_CHECKS[settings.needs.gold]
    )
    if sets.shortage:
        raise UserError(sets.shortage)
    for warning in (*renderer.unread_variables(), *sets.warnings):
        log.warning("%s", warning)
    for line in sets.describe():
        log.info("%s", line)
    train = sets.train.table
    context.draft.write_arrow("train", train)
    context.draft.write_arrow("test", sets.test.table if sets.test else train.slice(0, 0))
    for name, prompts in sets.test_sets.items():
        context.draft.write_arrow(f"test_{name}", prompts.table)
    if settings.pairs:
        context.draft.write_table("pairs", read_pairs(settings.pairs))
    sources = data.by_key | ({"reward_model.pairs": settings.pairs} if settings.pairs else {})
    shows_tools = renderer.tools or any(each.has_tools_column for each in sets.all)
    return {
        **({"tools": json.dumps(renderer.tools)} if shows_tools else {}),
        "train": sets.train.summary(),
        "test": sets.test.summary() if sets.test else None,
        "named_tests": list(sets.test_sets),
        **{f"test_{name}": prompts.summary() for name, prompts in sets.test_sets.items()},
        "date": renderer.today.isoformat(),
        "longest_prompt": sets.longest_prompt,
        "local_sources": {
            f"{key}.path": contents_digest(Path(source.path))
            for key, source in sources.items()
            if source.path
        },
    }


_PATH = {"path"}
_LOCATIONS = {
    "data": {"train": {"path": True, "__all__": _PATH}, "test": _PATH, "test_sets": {"__all__": _PATH}},
    "pairs": _PATH,
    "toolset": True,
}
PROMPTS = Stage("prompts", run, settings, locations=_LOCATIONS, can_be_recomputed=False)
