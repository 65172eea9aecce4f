import pytest
import transformers
from runs import manifest, manifests, table, tables, train_until

from grpo_flow.flows.api import audit, train
from grpo_flow.grpo_stages.engines.reward_text import RewardEncoder
from grpo_flow.grpo_stages.engines.training.reward_model import RewardModel
from grpo_flow.storage.frames import open_run

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def test_it_has_its_own_tokenizer_and_trains_on_the_ids_that_it_scores(small, tmp_path, monkeypatch):
    trained, scored = set(), set()
    fit, score = RewardModel.fit, RewardModel.score

    def spy_fit(self, batches, *rest):
        trained.update(
            ids for batch in batches for example in batch for ids in (example.ids, example.rejected_ids)
        )
        return fit(self, batches, *rest)

    monkeypatch.setattr(RewardModel, "fit", spy_fit)
    monkeypatch.setattr(
        RewardModel, "score", lambda self, ids, b: (scored.update(ids), score(self, ids, b))[1]
    )
    train("tiny", tmp_path, [*small, "rounds=1", f"reward_model.name={MINILM}"], direct=True)

    assert len(table(tmp_path, "round-000/model/sources").revision[1]) == 40
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    fresh = table(tmp_path, "round-001/reward_data/examples").query("not replayed")
    expected = {tuple(tokenizer(row.prompt, row.completion).input_ids) for row in fresh.itertuples()}
    assert expected
    assert expected <= trained
    assert expected <= scored


def test_pairs_that_truncation_makes_identical_are_dropped_and_counted(small, tmp_path, monkeypatch):
    encode = RewardEncoder.encode  # Outputs that differ only before the last `max_tokens` tokens.
    monkeypatch.setattr(
        RewardEncoder, "encode", lambda self, p, text, limit: encode(self, p, text + " tail" * 3, limit)
    )
    train("tiny", tmp_path, [*small, "rounds=0", "reward_model.max_tokens=8"], direct=True)
    (metrics,) = table(tmp_path, "round-000/reward_train/metrics").itertuples()
    assert metrics.dropped_identical == len(table(tmp_path, "round-000/reward_data/examples")) > 0
    assert not metrics.trained


def test_a_round_without_usable_examples_keeps_the_old_model_and_says_so(small, tmp_path, cli):
    code, output, notices = cli(
        "train", "tiny", "--run", tmp_path, "--direct", "--set", *small, "sampling.max_new_tokens=3"
    )
    assert code == 0
    assert "Round 2 has no usable reward-model examples" in notices
    assert "kept" in output
    assert not tables(tmp_path, "*/reward_train/metrics").trained.any()
    assert not any("safetensors" in name for name in manifest(tmp_path, "round-002/reward_train")["files"])
    assert cli("advance", tmp_path, "--rounds", 1, "--direct")[0] == 0  # Finds round 0's weights again.


@pytest.mark.parametrize("loss", ["pairwise", "pointwise"])
def test_the_learned_reward_can_be_the_only_one(small, tmp_path, loss):
    overrides = [*small, "rewards=[{kind: reward_model}]", f"reward_model.loss={loss}"]
    train("tiny", tmp_path, overrides, direct=True)
    scores = tables(tmp_path, "*/*/score/scores")
    assert list(scores) == ["rollout_id", "reward", "correct", "label", "reward_model"]
    assert (scores.reward == scores.reward_model).all()
    assert (tables(tmp_path, "*/*/update/metrics").grad_norm > 0).all()
    examples = tables(tmp_path, "*/reward_data/examples")
    assert examples.rejected_completion.isna().all() == (loss == "pointwise")
    assert examples.correct.all() == (loss == "pairwise")


def test_without_retraining_every_round_is_scored_by_the_model_of_round_0(small, tmp_path):
    settings = [*small, "reward_model.retrain=false", "steps_per_round=1"]
    train_until("round-002/step-0001/score", tmp_path, settings)
    assert train("tiny", tmp_path, settings, direct=True).rounds_done == 2
    assert {name for name in manifests(tmp_path) if "/reward_" in name} == {
        "round-000/reward_data",
        "round-000/reward_train",
    }
    folder = tmp_path / "round-000/reward_train/reward_model"
    model, tokenizer = (
        transformers.AutoModelForSequenceClassification.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    rollouts = open_run(tmp_path).rollouts()
    assert set(rollouts["round"]) == {1, 2} and rollouts.reward_model.nunique() > 1
    for row in rollouts.itertuples():
        logit = model(**tokenizer(f"{row.prompt}\n\n{row.completion}", return_tensors="pt")).logits
        assert row.reward_model == pytest.approx(logit.sigmoid().item(), abs=1e-5)
    assert audit(tmp_path, recompute=True).sound
