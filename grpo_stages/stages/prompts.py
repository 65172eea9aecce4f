"""Pin the train and test prompts, rendered to token ids once for the whole run."""

import json
import logging
from collections import Counter
from pathlib import Path
from typing import Any

from grpo_flow.grpo_stages.config import Config, Data, Section, Source
from grpo_flow.grpo_stages.data.local_files import contents_digest
from grpo_flow.grpo_stages.data.readers import read_problems
from grpo_flow.grpo_stages.data.rendering import as_messages, encode, render
from grpo_flow.grpo_stages.rewards.answers import is_readable
from grpo_flow.grpo_stages.stage import Stage, Summary, Work
from grpo_flow.storage.artifact import Artifact, Row
from grpo_flow.storage.errors import UserError
from grpo_flow.storage.files import hash_value

log = logging.getLogger("grpo_flow")


class Settings(Section):
    data: Data
    max_new_tokens: int
    evaluation_prompts: int


def settings(config: Config) -> Settings:
    return Settings(
        data=config.data,
        max_new_tokens=config.sampling.max_new_tokens,
        evaluation_prompts=config.evaluation.max_prompts,
    )


def _read(
    source: Source, split: str, data: Data, tokenizer: Any, limit: int, test_ids: set[str]
) -> tuple[list[Row], Counter[str]]:
    rows: dict[str, Row] = {}
    dropped: Counter[str] = Counter()
    for prompt, answer, solution in read_problems(source, split, data.prompt_column, data.answer_column):
        prompt_id = hash_value(as_messages(prompt))[:16]
        (ids,) = encode(tokenizer, [render(tokenizer, prompt, data.system_prompt)])
        if prompt_id in rows or prompt_id in test_ids:
            dropped["duplicate" if prompt_id in rows else "also in the test set"] += 1
        elif not is_readable(answer):
            dropped["unreadable gold"] += 1
        elif len(ids) > limit:
            dropped[f"over {limit} tokens"] += 1
        else:
            is_chat = not isinstance(prompt, str)
            text = json.dumps(prompt) if is_chat else prompt
            rows[prompt_id] = dict(  # noqa: C408
                prompt_id=prompt_id,
                prompt=text,
                is_chat=is_chat,
                prompt_ids=ids,
                answer=answer,
                solution=solution,
            )
    reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
    if not rows:
        raise UserError(f"data.{split} has no usable prompt ({reasons or 'it is empty'}). Check the data.")
    if dropped:
        log.warning("Left out of data.%s: %s.", split, reasons)
    return list(rows.values()), dropped


def run(work: Work, settings: Settings, *, model: Artifact) -> Summary:
    data, tokenizer = settings.data, work.resident.tokenizer
    limit = min(data.max_prompt_tokens, model.summary["context_length"] - settings.max_new_tokens)
    test = _read(data.test, "test", data, tokenizer, limit, set())[0] if data.test else []
    train, dropped = _read(data.train, "train", data, tokenizer, limit, {row["prompt_id"] for row in test})
    if settings.evaluation_prompts and not test:
        if len(train) < 2:
            raise UserError(
                "One prompt is too few to hold any out. Give data.test, or evaluation.max_prompts=0."
            )
        train.sort(key=lambda row: row["prompt_id"])
        count = min(settings.evaluation_prompts, max(1, len(train) // 10))
        test, train = train[:count], train[count:]
    work.draft.write_table("train", train)
    work.draft.write_table("test", test)
    sources = {"data.train.path": data.train, "data.test.path": data.test}
    return {
        "train": len(train),
        "test": len(test),
        "dropped": dict(dropped),
        "max_sequence_tokens": max(len(row["prompt_ids"]) for row in train + test) + settings.max_new_tokens,
        "local_sources": {
            key: contents_digest(Path(source.path))
            for key, source in sources.items()
            if source and source.path
        },
    }


PROMPTS = Stage("prompts", run, settings, locations={"data": {"train": {"path"}, "test": {"path"}}})
