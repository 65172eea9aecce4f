"""The manual's fenced blocks, and a reader who follows a page from top to bottom."""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from places import ROOT
from served import Served

BLOCK = re.compile(r'(?ms)^(?:<!-- ([^\n]*) -->\n)?```(\w*)(?: title="([^"]+)")?\n(.*?)^```')
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/**/*.md")])


class Block(NamedTuple):
    mark: str  # "slow", or "not run: " and the reason.
    language: str
    title: str  # The name of a file to save, or "output" for what the commands before it print.
    text: str


def blocks(page):
    return [Block(*found) for found in BLOCK.findall(page.read_text())]


def commands(block):
    return list(filter(None, (shlex.split(line, comments=True) for line in block.text.splitlines())))


def shape(text):
    """A text's words without its numbers, folders and rollouts, since those differ between machines."""
    numbers = r"[0-9a-f]{12,}|[-+]?\d[\d.,:]*(e-\d+)?|─+"
    rollouts = r"correct (True|False)|(reward models:|'\d\+).*"
    return " ".join(re.sub(rf"\S*/runs/|{rollouts}|{numbers}", " ", text).split())


class Reader(ExitStack):
    """Runs the commands in this process. With `direct`, the training ones go without Prefect."""

    def __init__(self, cli, monkeypatch, *, direct):
        super().__init__()
        self._cli, self._monkeypatch, self._direct = cli, monkeypatch, direct
        self._served, self._names, self.printed = None, {}, ""

    def _run(self, program, *words):
        if program == "export":
            for word in words:
                self._monkeypatch.setenv(*word.split("=", 1))
            return
        assert program == "grpo-flow", f"mark the block with {program} as not run"
        if words[0] == "serve":
            self._served = Served(Path.cwd())
            self._served.start(*words[1:])
            self.callback(self._served.stop)
            return
        more = ["--port", self._served.port] if words[0] == "schedule" else []
        more += ["--direct"] * (self._direct and words[0] in ("train", "advance", "fork", "rerun"))
        code, output, error = self._cli(*words, *more)
        assert code == 0, f"{shlex.join(words)}\n{error}"
        self.printed += error + output
        if words[:2] == ("labels", "export"):  # The reader now fills the sheet in.
            sheet = pd.read_csv(words[3])
            sheet.assign(label=sheet.index % 2).to_csv(words[3], index=False)

    def follow(self, block):
        if block.title == "output":
            for line in block.text.splitlines():
                assert line == "..." or shape(line) in shape(self.printed), (
                    f"{line}\nis not in\n{self.printed}"
                )
        elif block.title:
            Path(block.title).parent.mkdir(exist_ok=True)
            Path(block.title).write_text(block.text)
        elif block.language == "sh":
            self.printed = ""
            for words in commands(block):
                self._run(*words)
        elif block.language == "python":
            exec(block.text, self._names)
