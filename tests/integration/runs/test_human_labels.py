"""People as the judge, and labels that join a run between rounds."""

import csv
import json
import shutil

import openpyxl
import pandas as pd
import pytest
from judges import CountingJudge, grade
from runs import manifest, table, write_jsonl

from grpo_flow.flows.api import advance, audit, export_labels, fork, import_labels, train
from grpo_flow.grpo_stages.data.label_sheets import read_label, write_sheet
from grpo_flow.grpo_stages.data.readers.tasks import generate
from grpo_flow.storage import UserError, open_run, read_status

HUMAN = ["judge={kind: human}", "labels.share=0.9", "rounds=1", "sampling.temperature=1.5"]


def exported(run, path, count=None):
    export_labels(run, path, count)
    return list(map(json.loads, path.read_text().splitlines()))


def filled(rows):
    return [row | {"label": grade(row["output"])} for row in rows]


@pytest.fixture(scope="module")
def first_wait(small, tmp_path_factory):
    run = tmp_path_factory.mktemp("human") / "run"
    assert train("tiny", run, [*small, *HUMAN], direct=True).state == "waiting"
    return run


@pytest.fixture
def waiting(first_wait, tmp_path):
    return shutil.copytree(first_wait, tmp_path / "run")


def test_people_give_the_same_run_as_a_function_with_their_verdicts(small, waiting, tmp_path, cli):
    assert json.loads(cli("status", waiting, "--json")[1])["state"] == "waiting"
    code, shown, _ = cli("advance", waiting, "--direct")
    assert (code, "labels export" in shown) == (0, True)
    stops = []
    while (status := read_status(waiting)).state == "waiting":
        stops.append(status.waiting_for.split()[0])
        rows = exported(waiting, tmp_path / f"{len(stops)}.jsonl")
        assert (
            cli("labels", "import", waiting, write_jsonl(tmp_path / "back.jsonl", filled(rows)[::-1]))[0] == 0
        )
        advance(waiting, direct=True)
    assert stops[:3] == ["round-000/label", "round-000/evaluate", "round-001/step-0003/label"]
    judge = f"judge={CountingJudge(tmp_path).path}"
    twin = train("tiny", tmp_path / "twin", [*small, *HUMAN, judge, "labels.every_steps=3"], direct=True)
    assert (status.state, status.weights_digest, status.usage) == (
        "finished",
        twin.weights_digest,
        twin.usage,
    )
    assert [each.true_score for each in status.rounds] == [each.true_score for each in twin.rounds]
    assert audit(waiting, recompute=True, trust_code=True).sound
    assert fork(waiting, "round-000/label", tmp_path / "fork", direct=True).state == "finished"
    assert import_labels(waiting, write_jsonl(tmp_path / "again.jsonl", filled(rows))).known == len(rows)


def test_a_partly_filled_sheet_goes_on_or_waits_and_late_labels_still_count(waiting, tmp_path):
    rows = exported(waiting, tmp_path / "sheet.jsonl")
    result = import_labels(waiting, write_jsonl(tmp_path / "a.jsonl", filled(rows[:1]) + rows[1:]), wait=True)
    assert (result.answered, result.unanswered, result.goes_on) == (1, len(rows) - 1, False)
    assert advance(waiting, direct=True).waiting_for.startswith(f"round-000/label waits for {len(rows) - 1} ")
    assert exported(waiting, tmp_path / "rest.jsonl", 2) == rows[1:3]
    assert import_labels(waiting, write_jsonl(tmp_path / "b.jsonl", filled(rows[1:3]))).goes_on
    status = advance(waiting, direct=True)
    assert (status.rounds[0].labels, status.usage.judge_calls) == (3, 3)
    result = import_labels(waiting, write_jsonl(tmp_path / "c.jsonl", filled(rows)))
    assert (result.labels, result.known, result.round) == (len(rows) - 3, 3, 1)


def as_german_excel(source, target):
    frame = pd.read_csv(source, encoding="utf-8-sig").sort_values("output")
    frame["label"] = ["WAHR", "0,5", *["FALSCH"] * (len(frame) - 2)]
    frame.assign(notes="geprüft").to_csv(
        target, sep=";", encoding="cp1252", errors="replace", index=False, lineterminator="\r\n"
    )
    return frame.id.tolist()


def as_workbook_with_a_title(source, target):
    book = openpyxl.load_workbook(source)
    sheet = book.active
    for number in range(2, sheet.max_row + 1):
        sheet.cell(number, 4, {2: True, 3: 0.5}.get(number, "no"))
    names = [cell.value for cell in sheet["A"][1:]]
    sheet.insert_rows(1, 2)
    sheet["A1"] = "Batch 1"
    book.create_sheet("Instructions", 0)["A1"] = "Type 1 or 0."
    book.save(target)
    return names


@pytest.mark.parametrize(("suffix", "save"), [(".csv", as_german_excel), (".xlsx", as_workbook_with_a_title)])
def test_a_sheet_comes_back_as_a_spreadsheet_program_saves_it(waiting, tmp_path, suffix, save):
    export_labels(waiting, tmp_path / f"out{suffix}")
    names = save(tmp_path / f"out{suffix}", tmp_path / f"back{suffix}")
    assert import_labels(waiting, tmp_path / f"back{suffix}").answered == len(names)
    advance(waiting, direct=True)
    labels = table(waiting, "round-000/label/labels").set_index("rollout_id").label
    assert [labels[name.partition("#")[0]] for name in names] == [1, 0.5, *[0] * (len(names) - 2)]


def test_text_stays_text_in_a_sheet(tmp_path):
    texts = ["=1+1", "+A1", "-2", "@SUM(A1)", " =HYPERLINK(1)", "#N/A", "日本語\x1b", "x" * 40_000]
    rows = [{"id": "a", "prompt": text, "output": text, "label": None} for text in texts]
    for name in ("a.csv", "a.xlsx"):
        write_sheet(tmp_path / name, rows)
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["output"] for row in csv.DictReader(file)][:5] == [f"'{text}" for text in texts[:5]]
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx").active["C"][1:]
    assert {cell.data_type for cell in cells} == {"s"}
    assert [cell.value for cell in cells[:7]] == [*texts[:6], "日本語\\x1b"]
    with pytest.raises(UserError, match="already exists"):
        write_sheet(tmp_path / "a.csv", rows)
    assert list(map(read_label, [" Yes", 0, False, "80%", "", None, float("nan")])) == [
        1,
        0,
        0,
        0.8,
        *[None] * 3,
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"label": "maybe"}, "line 2 has the label 'maybe'"),
        ({"id": "round-000/label:g0.0#12345678"}, "has no such rollout"),
        ({"id": None}, "has no such rollout"),
        ({"label": 0}, "line 2 has the same id as line 1"),
    ],
)
def test_a_sheet_with_a_mistake_imports_nothing(waiting, tmp_path, change, words):
    first = exported(waiting, tmp_path / "sheet.jsonl")[0] | {"label": 1}
    with pytest.raises(UserError, match=words):
        import_labels(waiting, write_jsonl(tmp_path / "back.jsonl", [first, first | change]))
    with pytest.raises(UserError, match="has a label"):
        import_labels(waiting, tmp_path / "sheet.jsonl")
    assert read_status(waiting).usage.judge_calls == 0


def pairs(start, stop):
    rows = generate("sums", "train", stop)[start:]
    return [
        {"prompt": row["prompt"], "chosen": row["solution"][:5], "rejected": row["solution"]} for row in rows
    ]


def test_pairs_are_measured_on_and_more_can_join_between_rounds(small, tmp_path, caplog):
    file, run = write_jsonl(tmp_path / "pairs.jsonl", pairs(0, 60)), tmp_path / "run"
    train(
        "tiny",
        run,
        [*small, f"reward_model.pairs={file}", "reward_model.heldout_prompts=0", "rounds=1"],
        direct=True,
    )
    held, examples = (table(run, f"round-000/reward_data/{name}") for name in ("heldout_labels", "examples"))
    assert len(held) // 2 + len(examples) == 60
    assert manifest(run, "round-000/reward_train")["summary"]["heldout_pairs"] == len(held) // 2 > 3

    write_jsonl(file, pairs(0, 100))
    advance(run, direct=True)
    assert "To add its new pairs, run `grpo-flow labels import" in caplog.text
    result = import_labels(run, file)
    assert (result.pairs, result.known, result.round) == (40, 60, 2)
    rows = filled(exported(run, tmp_path / "sheet.jsonl", 12))
    assert import_labels(run, write_jsonl(tmp_path / "back.jsonl", rows)).labels == 12
    caplog.clear()
    status = advance(run, 1, direct=True)
    assert "new pairs" not in caplog.text
    imported = open_run(run).table("imported/labels")
    imported = imported[imported.place.str.startswith("line")]
    assert imported.source.value_counts().to_dict() == {str(file): 80, str(tmp_path / "back.jsonl"): 12}
    assert (
        manifest(run, "round-002/step-0001/score")["inputs"]["reward_model"]["address"]
        == "round-002/step-0000/reward_train"
    )
    assert manifest(run, "round-002/step-0000/reward_train")["summary"]["examples"] > 30
    assert audit(run, recompute=True).sound
    assert (
        fork(run, "round-001/checkpoint", tmp_path / "fork", direct=True).weights_digest
        == status.weights_digest
    )
    assert not {row["id"] for row in rows} & {row["id"] for row in exported(run, tmp_path / "next.jsonl")}


def test_labels_need_a_reward_model_to_learn_from_them(small, tmp_path):
    train(
        "tiny",
        tmp_path / "run",
        [*small, "rounds=0", "reward_model=null", "rewards=[{kind: length}]"],
        direct=True,
    )
    with pytest.raises(UserError, match="no reward model"):
        import_labels(tmp_path / "run", write_jsonl(tmp_path / "pairs.jsonl", pairs(0, 2)))


def test_a_corrected_label_replaces_the_old_one(small, tmp_path):
    run, judge = tmp_path / "run", f"judge={CountingJudge(tmp_path).path}"
    train(
        "tiny",
        run,
        [*small, judge, "rounds=1", "reward_model.loss=pointwise", "reward_model.history=all"],
        direct=True,
    )
    old = table(run, "round-001/reward_data/examples").query("not replayed")
    rows = [
        {"id": name, "label": 1 - target} for name, target in zip(old.rollout_id, old.target, strict=True)
    ]
    import_labels(run, write_jsonl(tmp_path / "flipped.jsonl", rows))
    advance(run, 1, direct=True)
    both = table(run, "round-002/reward_data/examples").merge(old, on="rollout_id")
    assert len(both) > 5
    assert (both.target_x == 1 - both.target_y).all()
    # The judge's labels have trained on these prompts, so none of them can measure the model.
    assert "heldout_labels.parquet" not in manifest(run, "round-002/step-0000/reward_data")["files"]


def test_a_corrected_label_forms_pairs_with_its_group_and_outlasts_the_judges(small, tmp_path):
    run, judge = tmp_path / "run", f"judge={CountingJudge(tmp_path).path}"
    prompts = write_jsonl(tmp_path / "one.jsonl", [{"prompt": "1+2+3+4=", "answer": "10"}])
    settings = [f"data={{train: {prompts}}}", "evaluation.max_prompts=0", "sampling.max_new_tokens=1"]
    settings += ["sampling.temperature=1.5", "sampling.group_size=8", "reward_model.history=all", "rounds=1"]
    train("tiny", run, [*small, judge, *settings], direct=True)
    rollouts = open_run(run).rollouts()
    varied = rollouts[rollouts.groupby("group_id").completion.transform("nunique") > 1]
    best = varied[varied.completion == rollouts.completion.mode()[0]].iloc[0]
    assert not rollouts.correct.any()
    result = import_labels(run, write_jsonl(tmp_path / "fix.jsonl", [{"id": best.rollout_id, "label": 1}]))
    assert result.labels == 1
    advance(run, 1, direct=True)
    for stage in ("round-002/step-0000", "round-002"):
        fresh = table(run, f"{stage}/reward_data/examples").query("not replayed")
        assert set(fresh.completion) == {best.completion}
    assert audit(run, recompute=True).sound
