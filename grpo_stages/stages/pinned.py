"""What the run has pinned, read once: the tokenizer, the prompts and the date."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property
from typing import Any

from ...storage import PINNED_MODELS, PINNED_PROMPTS, Artifact, RunFolder
from ..config import Data
from ..core.tokenizing import decode
from ..data.prompt_table import PromptTable
from ..data.rendering import Renderer
from ..environments.chat_format import ChatFormat


class PinnedInputs:
    """The pinned inputs that every stage may read, as they stand in a round. It loads no weights."""

    def __init__(self, folder: RunFolder, round: int = 0) -> None:
        self._folder, self._round = folder, round
        self._tables: dict[tuple[str, str], PromptTable] = {}

    @cached_property
    def model(self) -> Artifact:
        """The artifact of the `model` stage."""
        return self._folder.require(PINNED_MODELS)

    @cached_property
    def _prompts(self) -> Artifact:
        return self._folder.newest("prompts", self._round) or self._folder.require(PINNED_PROMPTS)

    @property
    def longest_prompt(self) -> int:
        """The most tokens that any of the prompts has."""
        return self._prompts.summary["longest_prompt"]

    @property
    def train_size(self) -> int:
        """The number of training prompts."""
        return self._prompts.summary["train"]["kept"]

    @cached_property
    def tokenizer(self) -> Any:
        """The policy's tokenizer."""
        from ..engines.models.loading import ModelSource, load_tokenizer

        return load_tokenizer(ModelSource(str(self.model.folder("tokenizer"))))

    @cached_property
    def renderer(self) -> Renderer:
        """The renderer that turns a prompt into token ids, with the settings and the date of round 0."""
        data = Data.model_validate(self._prompts.manifest.settings["data"])
        renderer = Renderer.of(self.tokenizer, data, date.fromisoformat(self._prompts.summary["date"]))
        return replace(renderer, tools=json.loads(self._prompts.summary.get("tools", "null")))

    @cached_property
    def chat(self) -> ChatFormat:
        """How the policy's chat template writes tool calls and their results."""
        return ChatFormat(self.renderer, self.model.summary["eos_ids"])

    def today(self) -> date:
        """Return the date on which the prompts were pinned."""
        return date.fromisoformat(self._prompts.summary["date"])

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of sampled tokens, with any tags that are special tokens."""
        return decode(self.tokenizer, ids)

    def prompts(self, artifact: Artifact, split: str = "train") -> PromptTable:
        """Return one of the prompt sets, which is read only once."""
        if (artifact.id, split) not in self._tables:
            self._tables[artifact.id, split] = PromptTable(artifact.table(split), artifact.summary[split])
        return self._tables[artifact.id, split]
