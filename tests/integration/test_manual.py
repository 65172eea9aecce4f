"""The manual: its commands run, its generated pages are current, and it builds."""

import re
import runpy
import shutil
import subprocess
import sys

import pytest
from manual import PAGES, Reader, blocks, commands
from places import ROOT
from s3 import s3_server

from grpo_flow.flows.cli.app import _one_setting_per_flag, command_line

FOLLOWED = [ROOT / "docs/tutorial.md", *sorted(ROOT.glob("docs/guides/*.md"))]
LONG = ("bucket", "schedule", "speed", "python")  # These have no quick form.


@pytest.mark.parametrize(
    ("path", "is_whole"),
    [
        *(pytest.param(path, False, id=f"{path.stem}-quick") for path in FOLLOWED if path.stem not in LONG),
        *(pytest.param(path, True, id=f"{path.stem}-whole", marks=pytest.mark.slow) for path in FOLLOWED),
    ],
)
def test_a_reader_gets_through_the_page(path, is_whole, cli, tmp_path, monkeypatch, request):
    """The whole form runs under Prefect, and also trains the pretrained models."""
    monkeypatch.chdir(tmp_path)
    followed = [each for each in blocks(path) if not each.mark or (each.mark == "slow" and is_whole)]
    with Reader(cli, monkeypatch, direct=not is_whole) as reader:
        if (
            not is_whole
            and path.stem != "tutorial"
            and any("grpo-flow train tiny\n" in each.text for each in followed)
        ):
            shutil.copytree(
                request.getfixturevalue("tiny_run"), tmp_path / "runs/tiny"
            )  # It need not train again.
        if any("s3://" in each.text for each in followed if each.language == "sh"):
            pytest.importorskip("moto.server")
            for name, value in reader.enter_context(s3_server(tmp_path)).environment.items():
                monkeypatch.setenv(name, value)
        for block in followed:
            reader.follow(block._replace(text=block.text.replace("s3://bucket/", "s3://runs/")))


def test_every_other_command_is_one_that_the_command_line_takes():
    lines = [
        words for page in PAGES for each in blocks(page) if each.language == "sh" for words in commands(each)
    ]
    ours = [words[1:] for words in lines if words[0] == "grpo-flow"]
    assert len(ours) > 50
    for words in ours:
        command_line().parse_args([*_one_setting_per_flag(words)], print_error=False, exit_on_error=False)
    for script in (word for words in lines for word in words if re.match(r"(scripts|benchmarks)/", word)):
        assert (ROOT / script).exists(), script


def test_the_generated_pages_are_up_to_date(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    for path, text in runpy.run_path(str(ROOT / "scripts/update_docs.py"))["pages"]().items():
        assert path.read_text() == text, "run scripts/update_docs.py"


def test_it_builds_with_no_warning(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path], cwd=ROOT, check=True
    )


def test_the_readmes_and_the_source_point_to_headings_that_exist():
    folders = ("configs", "flows", "grpo_stages", "storage")
    files = [*ROOT.glob("README*.md"), *(file for name in folders for file in (ROOT / name).rglob("*.py"))]
    links = {
        link
        for file in files
        for link in re.findall(r"(docs/[\w/-]+\.(?:md|png))(?:#([\w-]+))?", file.read_text())
    }
    assert len(links) > 30
    for path, anchor in links:
        assert (ROOT / path).exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", (ROOT / path).read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
            path,
            anchor,
        )
