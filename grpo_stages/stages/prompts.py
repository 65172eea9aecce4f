"""Pin the train and test prompts, and any preference pairs, by copying them into the run."""

import json
from datetime import date

import pyarrow.compute as pc

from ...storage import Artifact, UserError
from ..config import Config, Data, Section, Source, added
from ..config.toolset import Toolset
from ..core.log import log
from ..data.local_files import contents_digest
from ..data.preference_pairs import read_pairs
from ..data.prompt_needs import PromptNeeds
from ..data.prompt_sets import PromptSets, load_prompt_sets
from ..data.rendering import Renderer
from ..environments.checking import with_tools
from ..rewards.rules import ANSWER_CHECKS
from .pinned import PinnedInputs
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


def _kept_test(settings: Settings, previous: Artifact | None) -> list[str]:
    """Return the ids of a test set that was held out earlier. It stays, so that rounds can be compared."""
    if previous is None or settings.data.test or previous.manifest.settings["data"]["test"]:
        return []
    return previous.table("test", ["prompt_id"])["prompt_id"].to_pylist()


def read(pinned: PinnedInputs, settings: Settings, previous: Artifact | None) -> tuple[Renderer, PromptSets]:
    """Load and check the prompt sets. `previous` is the stage's last artifact, if the run has one."""
    data, model = settings.data, pinned.model.summary
    today = date.fromisoformat(previous.summary["date"]) if previous else date.today()
    renderer = Renderer.of(pinned.tokenizer, data, today)
    renderer = with_tools(renderer, settings.toolset, model["eos_ids"], settings.needs_environment_reward)
    is_readable, held = ANSWER_CHECKS[settings.needs.gold], _kept_test(settings, previous)
    sets = load_prompt_sets(data, settings.needs, renderer, model["context_length"], is_readable, held)
    if sets.shortage:
        raise UserError(sets.shortage)
    return renderer, sets


def _write_unseen(context: StageContext, sets: PromptSets, previous: Artifact) -> Summary:
    """Write the prompts that training takes first: those still waiting from `previous`, and then the new."""
    ids, known = sets.train.table["prompt_id"], previous.table("train", ["prompt_id"])["prompt_id"]
    place = context.runtime.earlier.prompts
    waiting = previous.table("unseen")["prompt_id"] if "unseen" in previous.table_names else ids[:0]
    waiting = waiting[place - previous.summary.get("first_place", 0) :]
    new = ids.filter(pc.invert(pc.is_in(ids, known))).sort()  # Ids are hashes, so this shuffles them.
    unseen = [*waiting.filter(pc.is_in(waiting, ids)).to_pylist(), *new.to_pylist()]
    context.draft.write_columns("unseen", unseen)
    log.info("%s of the training prompts are new.", f"{len(new):,}")
    for each in sets.all[1:]:
        if count := pc.sum(pc.is_in(each.table["prompt_id"], known)).as_py():
            log.warning("%d test prompt(s) of %s were training prompts until now.", count, each.source)
    return {"first_place": place, "new": len(new)}


def run(
    context: StageContext, settings: Settings, *, model: Artifact, previous: Artifact | None = None
) -> Summary:
    """Write a table for each prompt set. Record the date and the tools."""
    data, (renderer, sets) = settings.data, read(context.pinned, settings, previous)
    for warning in (*renderer.unread_variables(), *sets.warnings):
        log.warning("%s", warning)
    for line in sets.describe():
        log.info("%s", line)
    train = sets.train.table
    context.draft.write_arrow("train", train)
    later = _write_unseen(context, sets, previous) if previous else {}
    if previous and _kept_test(settings, previous):
        context.draft.copy_table(previous, "test")
        longest = max(sets.longest_prompt, previous.summary["longest_prompt"])
        later |= {"test": previous.summary["test"], "longest_prompt": longest}
    else:
        context.draft.write_arrow("test", sets.test.table if sets.test else train.slice(0, 0))
    for name, prompts in sets.test_sets.items():
        context.draft.write_arrow(f"test_{name}", prompts.table)
    sources, digests = data.by_key, {}
    if (
        settings.pairs
        and previous
        and previous.manifest.settings["pairs"] == settings.pairs.model_dump(mode="json")
    ):
        context.draft.copy_table(previous, "pairs")
        digests = {key: each for key, each in previous.summary["local_sources"].items() if "pairs" in key}
    elif settings.pairs:
        context.draft.write_table("pairs", read_pairs(settings.pairs))
        sources |= {"reward_model.pairs": settings.pairs}
    digests |= {f"{key}.path": contents_digest(source.path) for key, source in sources.items() if source.path}
    shows_tools = renderer.tools or any(each.has_tools_column for each in sets.all)
    return {
        **({"tools": json.dumps(renderer.tools)} if shows_tools else {}),
        "train": sets.train.summary(),
        "test": sets.test.summary() if sets.test else None,
        "named_tests": list(sets.test_sets),
        **{f"test_{name}": prompts.summary() for name, prompts in sets.test_sets.items()},
        "date": renderer.today.isoformat(),
        "longest_prompt": sets.longest_prompt,
        "local_sources": digests,
        **later,
    }


_PATH = {"path"}
_LOCATIONS = {
    "data": {"train": {"path": True, "__all__": _PATH}, "test": _PATH, "test_sets": {"__all__": _PATH}},
    "pairs": _PATH,
    "toolset": True,
}
PROMPTS = Stage("prompts", run, settings, locations=_LOCATIONS, can_be_recomputed=False)
