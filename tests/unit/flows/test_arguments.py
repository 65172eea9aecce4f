"""How the command line reads its arguments."""

import re

import pytest
from places import ROOT

from grpo_flow.flows import api
from grpo_flow.storage.errors import GrpoFlowError


@pytest.fixture
def given(monkeypatch):
    calls = []

    def record(*arguments, **options):
        calls.append((*arguments, options))
        raise GrpoFlowError("recorded")

    for name in ("train", "fork", "advance", "export"):
        monkeypatch.setattr(api, name, record)
    return calls


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            ["train", "c", "--set", "a=1", "b=[1, 2]", "--direct", "--set=c={d: x,y}"],
            ("c", None, ("a=1", "b=[1, 2]", "c={d: x,y}"), {"direct": True}),
        ),
        (["train", "--run", "first", "--run=007", "1e3"], ("1e3", "007", (), {"direct": False})),
        (["train", "--set", "a=1", "--set=b=2", "c"], ("c", None, ("a=1", "b=2"), {"direct": False})),
        (["train", "--set", "a=1", "b=2", "--", "c"], ("c", None, ("a=1", "b=2"), {"direct": False})),
        (["train", "c", "--run", "none"], ("c", "none", (), {"direct": False})),
        (["train", "--direct", "--", "-odd"], ("-odd", None, (), {"direct": True})),
        (["advance", "train", "--rounds", "-1"], ("train", -1, (), {"direct": False, "new_prompts": False})),
        (["fork", "--into", "null", "r", "--at", "x"], ("r", "x", "null", (), {"direct": False})),
        (
            ["export", "a b", "[c]", "--trust-code", "--processes", "2"],
            (
                "a b",
                "[c]",
                None,
                {
                    "model": "policy",
                    "adapter": False,
                    "trust_code": True,
                    "processes": 2,
                    "push": None,
                    "public": False,
                },
            ),
        ),
    ],
)
def test_arguments_arrive_as_they_were_typed(arguments, expected, given, cli):
    assert cli(*arguments)[0] == 1
    assert given == [expected]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "train"),
        (["trian"], "train"),
        (["train"], "CONFIG"),
        (["train", "c", "--dir"], "--dir"),
        (["train", "c", "--set"], "--set"),
        (["fork", "r", "--at", "x"], "--into"),
        (["advance", "r", "--rounds", "many"], "--rounds"),
        (["advance", "r", "--rounds", "1.5"], "--rounds"),
        (["schedule", "r", "--every", "1d", "--remove"], "exactly one"),
        (["report"], "at least one run"),
    ],
)
def test_a_mistake_exits_2_with_one_message(arguments, words, given, cli):
    code, output, error = cli(*arguments)
    assert (code, output, given) == (2, "", [])
    assert words in error


def test_help_shows_every_command_and_option_that_the_docs_do(cli):
    sections = (ROOT / "docs/reference/commands.md").read_text().split("\n## ")[1:]
    assert len(sections) == 20
    for section in sections:
        command = section.partition("\n")[0].split()
        assert command[0] in cli("--help")[1]
        code, output, _ = cli(*command, "--help")
        assert (
            code,
            set(re.findall(r"\| `(--[a-z-]+)", section)) - set(re.findall(r"--[a-z-]+", output)),
        ) == (0, set())
        assert "|  |" not in section, "an argument has no help"
