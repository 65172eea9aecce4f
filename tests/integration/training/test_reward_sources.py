"""Classifiers, judges and preference pairs."""

import pytest
import torch
from runs import table, tables, write_jsonl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from grpo_flow.flows.api import check, train
from grpo_flow.grpo_stages.config.sections.data import Source
from grpo_flow.grpo_stages.core.prompts import as_text, stored_prompt
from grpo_flow.grpo_stages.data.preference_pairs import read_pairs
from grpo_flow.storage import UserError

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ONE_STEP = ["rounds=1", "steps_per_round=1", "evaluation.max_prompts=0"]


def logits(name, prompt, completion):
    with torch.no_grad():
        inputs = AutoTokenizer.from_pretrained(name)(prompt, completion, return_tensors="pt")
        return AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits[0]


def test_pretrained_classifiers_score_frozen_or_start_the_reward_model(small, tmp_path):
    frozen = f"{{kind: classifier, name: gloom, model: {SENTIMENT}, label: NEGATIVE, sigmoid: true}}"
    overrides = [
        f"rewards=[{frozen}, {{kind: reward_model}}]",
        f"reward_model={{name: {RERANKER}, initial_prompts: 0, heldout_prompts: 1}}",
    ]
    train("tiny", tmp_path, [*small, *ONE_STEP, *overrides], direct=True)
    rows = tables(tmp_path, "*/*/sample/rollouts").merge(tables(tmp_path, "*/*/score/scores"))
    row = rows.merge(table(tmp_path, "round-000/prompts/train")).iloc[5]
    assert row.gloom == pytest.approx(
        logits(SENTIMENT, row.prompt, row.completion).softmax(0)[0].item(), abs=1e-4
    )
    assert row.reward_model == pytest.approx(logits(RERANKER, row.prompt, row.completion).item(), abs=1e-3)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (f"model: {SENTIMENT}, label: GOOD", "NEGATIVE, POSITIVE"),
        ("model: 'scratch:32x1'", "no trained classification head"),
    ],
)
def test_a_wrong_classifier_is_explained(entry, words):
    with pytest.raises(UserError, match=words):
        check("tiny", [f"rewards=[{{kind: classifier, {entry}}}]"])


@pytest.fixture
def no_golds(small, tmp_path):
    prompts = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": f"{n % 6 + 1}+{n // 6 + 1}+2+3="} for n in range(36)]
    )
    return [*small, f"data={{train: {prompts}}}", "rewards=[{kind: reward_model}]"]


@pytest.mark.parametrize("verdict", ["'4' in c", "-len(set(c))"])
def test_a_judge_labels_the_reward_data_where_there_is_no_gold(no_golds, tmp_path, verdict):
    with pytest.raises(UserError, match="`judge`"):
        check("tiny", no_golds)
    (tmp_path / "judge.py").write_text(
        f"def judge(completions, **_): return [{verdict} for c in completions]"
    )
    train("tiny", tmp_path / "run", [*no_golds, f"judge={tmp_path}/judge.py:judge"], direct=True)
    assert tables(tmp_path / "run", "*/reward_train/metrics").trained.all()
    for row in tables(tmp_path / "run", "*/reward_data/examples").itertuples():
        assert eval(verdict, {"c": row.completion}) > eval(verdict, {"c": row.rejected_completion})


@pytest.mark.parametrize("loss", ["pairwise", "pointwise"])
def test_preference_pairs_are_round_zeros_data_and_are_replayed(no_golds, tmp_path, loss):
    rows = [{"prompt": f"{n}+1=", "chosen": f"#### {n + 1}", "rejected": "no idea"} for n in range(20)]
    (tmp_path / "judge.py").write_text(
        "def judge(completions): return [sum(c.encode()) for c in completions]"
    )
    overrides = [
        *no_golds,
        f"reward_model.pairs={write_jsonl(tmp_path / 'p.jsonl', rows)}",
        f"reward_model.loss={loss}",
    ]
    train("tiny", tmp_path / "alone", overrides, direct=True)
    assert list(tables(tmp_path / "alone", "*/reward_train/metrics").trained) == [True, False, False]
    first = table(tmp_path / "alone", "round-000/reward_data/examples")
    held = table(tmp_path / "alone", "round-000/reward_data/heldout_labels").query("label == 1")
    assert 0 < len(held) < len(rows) / 2
    assert sorted([*first.query("correct").completion, *held.completion]) == sorted(r["chosen"] for r in rows)

    train(
        "tiny",
        tmp_path / "judged",
        [*overrides, f"judge={tmp_path}/judge.py:judge", "rounds=1", "reward_model.replay_of=history"],
        direct=True,
    )
    replayed = table(tmp_path / "judged", "round-001/reward_data/examples").query("replayed")
    assert len(replayed) > 0
    assert set(replayed.prompt) <= {row["prompt"] for row in rows}


def turn(role, content):
    return [{"role": role, "content": content}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky", "chosen": "blue", "rejected": "black"},
        {"chosen": "The sky blue", "rejected": "The sky black"},
        {
            "prompt": turn("user", "The sky"),
            "chosen": turn("assistant", "blue"),
            "rejected": turn("assistant", "black"),
        },
        {
            side: turn("user", "The sky") + turn("assistant", text)
            for side, text in [("Chosen", "blue"), ("Rejected", "black")]
        },
    ],
)
def test_trls_four_preference_layouts(tmp_path, row):
    (pair,) = read_pairs(Source(path=str(write_jsonl(tmp_path / "p.jsonl", [row]))))
    assert (as_text(stored_prompt(pair)), pair["chosen"].strip(), pair["rejected"].strip()) == (
        "The sky",
        "blue",
        "black",
    )
