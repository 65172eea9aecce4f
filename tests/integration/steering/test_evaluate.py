"""Evaluating and exporting a model."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import yaml
from judges import CountingJudge
from runs import snapshot, table, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_flow.flows.api import advance, audit, evaluate, export
from grpo_flow.storage import UserError, read_status


def answers_by_transformers(folder, rows):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    for row in rows:
        ids = torch.tensor([tokenizer(row["prompt"]).input_ids])
        output = model.generate(ids, do_sample=False, max_new_tokens=28)[0, ids.shape[1] :]
        yield tokenizer.decode(output, skip_special_tokens=True)


def test_a_runs_policy_is_scored_on_any_file_as_its_export_is(run, sums, tmp_path, cli):
    data, before = write_jsonl(tmp_path / "new.jsonl", rows := sums[70:110]), snapshot(run)
    code, output, _ = cli(
        "evaluate", run, "--data", data, "--at", "round-001", "--into", tmp_path / "kept", "--json"
    )
    result = json.loads(output)
    assert (code, result["prompts"], result["at"]) == (0, 40, "round-001/step-0003/update")
    assert result["accuracy_low"] < result["accuracy"] < result["accuracy_high"]
    assert "among the run's training prompts" in result["warnings"][0]
    assert snapshot(run) == before and audit(tmp_path / "kept", recompute=True).sound
    export(run, tmp_path / "model", "round-001")
    stored = table(tmp_path / "kept", "round-002/step-0000/evaluate/rollouts")
    assert sorted(stored.completion) == sorted(answers_by_transformers(tmp_path / "model", rows))
    plain = evaluate(tmp_path / "model", data=data, overrides=["sampling.max_new_tokens=28"])
    assert plain.accuracy == result["accuracy"] == stored.correct.mean()
    assert evaluate(run).accuracy == read_status(run).rounds[-1].heldout_accuracy
    with pytest.raises(UserError, match="holds an evaluation"):
        advance(tmp_path / "kept", 1)
    with pytest.raises(UserError, match="holds another"):
        evaluate(run, data=data, into=tmp_path / "kept")


def test_two_models_differ_by_more_than_noise_or_not(run, sums, tmp_path, cli):
    data = write_jsonl(tmp_path / "new.jsonl", sums[100:160])
    result = evaluate("scratch:64x2", run, data=data)
    assert result.difference.is_significant and result.difference.low > 0
    assert result.difference.value == pytest.approx(result.other.accuracy - result.accuracy)
    code, output, _ = cli(
        "evaluate", run, "--data", data, "--at", "round-002", "--at", "round-002/step-0001/update"
    )
    assert code == 0 and "could be noise" in output


def test_two_models_get_the_runs_own_test_set_whatever_became_of_its_files(run, warm_model, sums, tmp_path):
    advance(run, 1, [f"data.train={write_jsonl(tmp_path / 'b.jsonl', sums[100:140])}"], direct=True)
    (tmp_path / "b.jsonl").unlink()
    result = evaluate(run, warm_model)
    assert result.prompts == result.other.prompts == result.difference.prompts == 8
    assert result.other.warnings == [
        "This policy comes with no reward model, so its reward leaves out the reward_model source."
    ]
    early = write_jsonl(tmp_path / "early.jsonl", sums[:80] * 2)
    result = evaluate(run, data=early, config={"sampling": {"max_new_tokens": 28}})
    assert [warning.split()[0] for warning in result.warnings] == ["72", "80"]


def test_no_verdict_is_bought_twice(run, tmp_path):
    judge = CountingJudge(tmp_path / "judge")
    first, second = (
        evaluate(run, overrides=[f"judge={judge.path}", "evaluation.samples=2"]) for _ in range(2)
    )
    assert first == second and len(judge.asked) == 8 * 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["RUN", "--data", "absent.jsonl"], "no file"),
        (["RUN", "--at", "round-007"], "has not finished"),
        (["RUN", "--set", "model.name=x"], "Export it"),
        (["scratch:64x2"], "--data"),
        (["scratch:64x2", "--data", "a.jsonl", "--at", "best"], "never for a plain model"),
    ],
)
def test_a_mistake_gets_one_message(arguments, words, two_rounds, cli):
    code, _, error = cli("evaluate", *(two_rounds if each == "RUN" else each for each in arguments))
    assert code == 2 and words in error


def test_the_card_has_the_lineage_and_the_results_and_no_path(run, sums, tmp_path):
    more = write_jsonl(tmp_path / "<b>|`x.jsonl", sums[80:90])
    status = advance(run, 2, {"data.train+": more, "optimizer.learning_rate": 3e-4}, direct=True)
    export(run, tmp_path / "model", "round-003")
    _, header, card = (tmp_path / "model/README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["pipeline_tag"] == "text-generation"
    assert (
        "after 9 steps" in card and "`optimizer.learning_rate` to 0.0003" in card and "`<b> x.jsonl`" in card
    )
    assert f"| 3 | `test` | 8 | {status.rounds[3].heldout_accuracy:.1%} |" in card and "| 4 |" not in card
    assert str(tmp_path.parent) not in card


class Hub(BaseHTTPRequestHandler):
    """The few requests of the hub that a push makes."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests[self.path] = body
        url = f"http://127.0.0.1:{self.server.server_port}/team/model"
        files = json.loads(body)["files"] if "preupload" in self.path else []
        reply = {"url": url, "commitUrl": f"{url}/commit/0", "commitOid": "0" * 40}
        reply["files"] = [
            {"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in files
        ]
        self.send_response(200 if self.headers["Authorization"] == "Bearer right" else 401)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def test_a_push_makes_a_private_repository_with_every_file(two_rounds, tmp_path, monkeypatch):
    import huggingface_hub

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.requests = {}
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "wrong")
        with pytest.raises(UserError, match="HF_TOKEN"):
            export(two_rounds, tmp_path / "model", push="team/model")
        assert not (tmp_path / "model").exists()
        monkeypatch.setenv("HF_TOKEN", "right")
        export(two_rounds, tmp_path / "model", push="team/model")
        hub.shutdown()
    created = json.loads(hub.requests["/api/repos/create"])
    assert created.get("private") or created["visibility"] == "private"
    lines = map(json.loads, hub.requests["/api/models/team/model/commit/main"].splitlines())
    pushed = {line["value"]["path"] for line in lines if line["key"] == "file"}
    assert pushed == {path.name for path in (tmp_path / "model").iterdir()}
