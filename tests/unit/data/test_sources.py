"""Several sources, shards, other layouts, and prompts that lack a part of their problem."""

import json
import re
from collections import Counter

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import manifest, table, tables, write_jsonl

from grpo_flow.flows.api import audit, check, train
from grpo_flow.grpo_stages.data.order import mixed_rows
from grpo_flow.storage import UserError

BARE = ["model=scratch:32x1", "sft=null", "reward_model=null", "rewards=[{kind: math_answer}]"]


def sums(start, stop, prompt="prompt", answer="answer"):
    return [{prompt: f"{n}+1=", answer: str(n + 1)} for n in range(start, stop)]


def checked(source, *more):
    return check("tiny", [*BARE, "evaluation.max_prompts=0", f"data={{train: {source}}}", *more])


@given(st.lists(st.tuples(st.integers(1, 9), st.sampled_from([0.1, 0.5, 1, 3])), min_size=1, max_size=4))
def test_sources_take_turns_by_weight_and_each_has_whole_epochs(sources):
    rows = [row for batch in range(40) for row in mixed_rows(sources, 5, 5 * batch, 7)]
    start, total = 0, sum(weight for _, weight in sources)
    for size, weight in sources:
        own = [row for row in rows if start <= row < start + size]
        assert abs(len(own) - 200 * weight / total) < len(sources)
        assert all(
            len(set(own[at : at + size])) == len(own[at : at + size]) for at in range(0, len(own), size)
        )
        start += size


def test_several_sources_keep_their_layouts_and_have_their_own_figures(tmp_path):
    (tmp_path / "b").mkdir()
    write_jsonl(tmp_path / "a.jsonl", sums(0, 30))
    for number in (1, 2):
        pd.DataFrame(sums(20 * number, 20 * number + 20, "q", "gold")).to_parquet(
            tmp_path / f"b/{number}.parquet"
        )
    (tmp_path / "own.py").write_text(
        "def f(completions, gold=None, **_): return [len(g or '') for g in gold]"
    )
    (config := tmp_path / "job.yaml").write_text(
        "model: scratch:32x1\nrounds: 1\nsteps_per_round: 2\nsampling: {group_size: 2, max_new_tokens: 2}\n"
        "data: {train: [{path: a.jsonl, weight: 3}, {path: b/*.parquet, prompt_column: q}]}\n"
        "rewards: [{kind: function, path: 'own.py:f'}]"
    )
    assert check(config)["summary"][1].startswith("Train b, with weight 1: ")
    train(config, run := tmp_path / "run", direct=True)
    rows = tables(run, "*/*/sample/rollouts").merge(table(run, "round-000/prompts/train"), on="prompt_id")
    assert Counter(rows.source) == {"a": 12, "b": 4}
    figures = manifest(run, "round-001/step-0001/score")["summary"]["by_source"]
    assert (figures["a"]["reward"], figures["b"]["reward"]) == (0, 2)
    rates = table(run, "round-001/evaluate/rates").set_index("test_set").prompts
    assert rates["test"] == rates["test/a"] + rates["test/b"] == 6
    assert audit(run, recompute=True, trust_code=True).sound
    assert train(config, run, ["rounds=2"], direct=True).steps_done == 4
    pd.DataFrame(sums(90, 92, "q", "gold")).to_parquet(tmp_path / "b/3.parquet")
    with pytest.raises(UserError, match=r"data\.train\.1\.path: .* does not hold what the run began with"):
        train(config, run, direct=True)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["part-2.jsonl", "part-10.jsonl", "README.txt", "_SUCCESS", ".hidden.jsonl"], [0, 1]),
        (["data/train-0-of-2.jsonl", "data/test-0-of-1.jsonl", "data/train-1-of-2.jsonl"], [0, 2]),
        (["day=1/x.jsonl", "day=2/x.jsonl"], [0, 1]),
        (["test.jsonl", "dev.jsonl"], "has the splits dev, test"),
        (["main/train.jsonl", "socratic/train.jsonl"], "different sets of files"),
        (["algebra.jsonl", "train_hard.jsonl"], "others that are not, such as algebra.jsonl"),
        (["notes.md"], "no data file"),
    ],
)
def test_a_folder_of_shards(tmp_path, files, expected):
    for number, name in enumerate(files):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_jsonl(tmp_path / name, sums(number, number + 1))
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            checked(tmp_path)
    else:
        assert checked(tmp_path)["train"]["preview"] == [sums(n, n + 1)[0] for n in expected]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_sharegpt(tmp_path, suffix):
    talk = [{"from": "Human ", "value": "2+2?"}, {"from": "gpt", "value": "It is 4."}]
    frame, path = (
        pd.DataFrame([{"conversations": talk, "system": "Add.", "answer": "4"}]),
        tmp_path / f"a.{suffix}",
    )
    write_jsonl(path, frame.to_dict("records")) if suffix == "jsonl" else getattr(frame, f"to_{suffix}")(path)
    (found,) = checked(path)["train"]["preview"]
    assert found["prompt"] == [{"role": "system", "content": "Add."}, {"role": "user", "content": "2+2?"}]


@pytest.mark.parametrize(
    "gold",
    [
        ["Mars", "it's red"],
        {"target": ["Mars", "it's red"]},
        {"value": "Mars", "aliases": ["it's red", "Mars"]},
        """['Mars', "it's red"]""",
        """['Mars' "it's red"]""",
    ],
)
def test_a_gold_answer_may_list_those_that_it_accepts(tmp_path, gold):
    source = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Which?", "answer": gold}])
    (found,) = checked(source, "rewards=[{kind: exact_match}]")["train"]["preview"]
    assert json.loads(found["answer"]) == ["Mars", "it's red"]


CHOICES = [r"(A) $\frac{1}{2}$", "(B) 2"]
LACKING = {
    "options": ({"options": CHOICES}, "\n".join(CHOICES)),
    "Choices": ({"Choices": {"label": ["A", "B"], "text": ["red", "blue"]}}, "A. red\nB. blue"),
    "choices": ({"choices": [{"label": "A", "text": r"\pi"}]}, r"A. \pi"),
    "candidates": ({"candidates": [0, 1.5]}, "0\n1.5"),
    "A": ({"A": "red", "B": "blue"}, "red"),
    "context": ({"context": "A jar holds 3 beads."}, "A jar holds 3 beads."),
}


@pytest.mark.parametrize("name", LACKING)
def test_a_prompt_that_lacks_a_column_is_reported_until_a_template_shows_it(tmp_path, name):
    columns, written = LACKING[name]
    source = write_jsonl(
        tmp_path / "a.jsonl", [{"question": f"Pick {n}", "answer": "A", **columns} for n in range(9)]
    )
    (warning,) = checked(source)["warnings"]
    assert f"in '{name}'" in warning and "data.prompt_template" in warning
    report = checked(source, f'data.prompt_template="{{prompt}} {{{name}}}"')
    assert (report["warnings"], report["rendered_prompt"]) == ([], f"Pick 0 {written}")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "0+1=", "answer": "7", "Setting": "On Mars"}, "another reference answer.*'Setting'"),
        ({"prompt": "<image> How many?", "answer": "7", "images": [{"path": "a.png"}]}, "only text"),
        ({"prompt": "Hard", "answer": r"\frac{1}"}, r"cannot read 1 reference answer"),
    ],
)
def test_check_warns(tmp_path, row, message):
    (warning,) = checked(write_jsonl(tmp_path / "a.jsonl", [*sums(0, 9), row]))["warnings"]
    assert re.search(message, warning)


def test_a_row_of_totals_is_no_prompt(tmp_path):
    (source := tmp_path / "a.csv").write_text(
        "prompt,answer\n1+1=,2\nTotal of 1 and 2?,3\nTOTAL:,5\n合計,5\n"
    )
    assert [checked(source)["train"][key] for key in ("kept", "total")] == [2, 2]


def test_an_empty_answer_column_is_named_with_the_others(tmp_path):
    rows = [row | {"answer": None} for row in sums(0, 3, answer="number")]
    (warning,) = checked(write_jsonl(tmp_path / "a.jsonl", rows))["warnings"]
    assert re.search("'answer' .* is empty.*data.answer_column.*'number'", warning)


def test_files_that_would_take_all_memory_are_refused(tmp_path):
    aliases = ["a0: &a0 [1, 1]", *(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(9))]
    (tmp_path / "aliases.yaml").write_text("\n".join(aliases))
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(2**30)
    for config, overrides, message in [
        (tmp_path / "aliases.yaml", [], "aliases"),
        (tmp_path / "huge.jsonl", [], "is no config"),
        ("tiny", [f"data.train={tmp_path}/huge.jsonl"], "line 1 has more than"),
    ]:
        with pytest.raises(UserError, match=message):
            train(config, tmp_path / "run", overrides)


@pytest.mark.slow
def test_a_parquet_file_with_over_2_gb_of_nested_text_trains(tmp_path):
    def rows(start):
        return pa.Table.from_pylist(
            [
                {"prompt": f"Task {n}", "extra": {"tests": f"{n:08}" * 137_500}}
                for n in range(start, start + 32)
            ]
        )

    with pq.ParquetWriter(tmp_path / "a.parquet", rows(0).schema, compression="zstd") as writer:
        for start in range(0, 2048, 32):
            writer.write_table(rows(start))
    settings = [
        f"data={{train: {tmp_path}/a.parquet}}",
        "rewards=[{kind: length}]",
        "rounds=1",
        "steps_per_round=1",
    ]
    train("tiny", tmp_path / "run", [*BARE, *settings, "evaluation.max_prompts=2"], direct=True)
    assert manifest(tmp_path / "run", "round-000/prompts")["summary"]["train"]["kept"] == 2046
