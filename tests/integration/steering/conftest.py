import shutil

import pytest
from runs import write_jsonl

from grpo_flow.flows.api import train
from grpo_flow.grpo_stages.data.readers.tasks import generate


@pytest.fixture(scope="session")
def sums():
    return list(generate("sums", "train", 200))


@pytest.fixture(scope="session")
def two_rounds(small, sums, tmp_path_factory):
    """A run on a file of 80 prompts, of which it has held 8 out."""
    folder = tmp_path_factory.mktemp("two_rounds")
    train(
        "tiny",
        folder / "run",
        [*small, f"data={{train: {write_jsonl(folder / 'a.jsonl', sums[:80])}}}"],
        direct=True,
    )
    return folder / "run"


@pytest.fixture
def run(two_rounds, tmp_path):
    return shutil.copytree(two_rounds, tmp_path / "run")


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def brevity(completions, **_): return [-len(text) / 100 for text in completions]\n"
        "def clock(completions, trainer_state, **_): return [trainer_state.global_step] * len(completions)\n"
        "def broken(completions, **_): raise TypeError('no')\n"
        "def is_even(completions, **_): return [float(text[-1:] in '02468') for text in completions]\n"
        "def needs_column(completions, extra, **_): return [1.0] * len(completions)\n"
    )
    return tmp_path / "mine.py"
