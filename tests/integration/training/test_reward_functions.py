import json
import signal

import psutil
import pytest
from processes import finish, start, wait_for
from runs import manifest, manifests, table, tables, write_jsonl

from grpo_flow.flows.api import train
from grpo_flow.storage import UserError, read_status


@pytest.mark.parametrize(
    ("path", "source", "words"),
    [
        ("absent.py:f", "", "Cannot find"),
        ("no.such.module:f", "", "Cannot find"),
        ("mine.py:g", "def f(): pass", "no function `g`, only: f"),
        ("mine.py:f", "def f(:", "SyntaxError"),
        ("mine.py:f", "import absent_module", "ModuleNotFoundError"),
    ],
)
def test_a_function_that_cannot_load_fails_before_any_work(tmp_path, monkeypatch, path, source, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=words):
        train("tiny", "run", [f"rewards=[{{kind: function, path: '{path}'}}]"], direct=True)
    assert not manifests(tmp_path / "run")


def test_a_mended_function_lets_the_run_go_on_and_is_recorded(small, tmp_path, cli):
    file, run = tmp_path / "mine.py", tmp_path / "run"
    source = (
        "def f(completions, trainer_state):\n"
        " return [len(c) / (trainer_state.global_step - %d) for c in completions]"
    )
    command = [
        "train",
        "tiny",
        "--run",
        run,
        "--direct",
        "--set",
        *small,
        f"rewards=[{{kind: function, path: '{file}:f'}}]",
    ]
    file.write_text(source % 2)
    code, _, error = cli(*command)
    assert (code, read_status(run).state) == (2, "failed")
    assert "mine.py:f raised ZeroDivisionError" in error
    assert "round-001/step-0003/sample:g0.0" in error
    before = manifests(run)
    assert "round-001/step-0003/sample" in before

    file.write_text(source % 9)  # Of the same size, and maybe within the same second.
    assert cli(*command)[0] == 0
    assert all(
        manifests(run)[address] == content
        for address, content in before.items()
        if "checkpoint" not in address
    )
    (event,) = json.loads((run / "run.json").read_text())["events"]
    sources = [
        manifest(run, f"round-001/step-000{step}/score")["settings"]["sources"]["f"] for step in (2, 3)
    ]
    assert (event["kind"], event["details"]) == ("function_changed", {"rewards.0": sources})


def test_the_source_is_in_the_fingerprint_and_its_place_is_not(small, tmp_path):
    prints = []
    for name, comment in [("a", ""), ("b", ""), ("c", "# changed")]:
        (tmp_path / f"{name}.py").write_text(f"def f(completions): return [0] * len(completions) {comment}")
        reward = f"rewards=[{{kind: function, path: '{tmp_path}/{name}.py:f'}}]"
        train(
            "tiny",
            tmp_path / name,
            [*small, "reward_model=null", "rounds=1", "steps_per_round=1", reward],
            direct=True,
        )
        prints.append(manifest(tmp_path / name, "round-001/step-0001/score")["fingerprint"])
    assert prints[0] == prints[1] != prints[2]


def test_none_nan_and_failures_in_the_total(small, tmp_path, caplog):
    (tmp_path / "mine.py").write_text(
        "def f(completions): return [2, None, float('nan'), 'x'] * (len(completions) // 4)"
    )
    rewards = (
        f"rewards=[{{kind: length}}, {{kind: function, path: '{tmp_path}/mine.py:f', weight: 3, "
        f"on_error: skip}}]"
    )
    train("tiny", tmp_path / "run", [*small, "rounds=1", rewards], direct=True)
    step = tmp_path / "run/round-001/step-0001"
    scores = table(step, "score/scores")[:4]
    assert list((scores.reward - scores.length).fillna(-1)) == pytest.approx([6, 0, 0, -1])
    assert list(table(step, "score/errors").error[:2]) == [
        "returned NaN",
        "returned 'x', which is not a number",
    ]
    assert not table(step, "advantage/advantages").advantages[3].any()
    assert "f failed on 6 rollout(s)" in caplog.text


def test_a_kill_leaves_no_worker_and_nothing_that_it_started(small, tmp_path):
    marker = tmp_path / "started"
    source = (
        f"import subprocess\ndef f(**_):\n subprocess.Popen(['sleep', '60'])\n open('{marker}', "
        f"'w')\n 10 ** 10 ** 9"
    )
    (tmp_path / "mine.py").write_text(source)
    reward = f"rewards=[{{kind: function, path: '{tmp_path}/mine.py:f'}}]"
    process = start(
        "train", "tiny", "--run", tmp_path / "run", "--direct", "--set", *small, reward, log=tmp_path / "log"
    )
    wait_for(marker.exists, process)
    children = psutil.Process(process.pid).children(recursive=True)
    assert "sleep" in [child.name() for child in children]
    process.kill()
    assert finish(process) == -signal.SIGKILL
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=3)[1])


def test_a_trl_length_reward_on_prompts_alone_moves_the_length(warm_model, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def reward_len(completions, **kwargs):\n"
        "    return [-abs(10 - len(completion)) for completion in completions]\n"
    )
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"{n % 6 + 1}+{n // 6 + 1}+2+3="} for n in range(36)])
    (tmp_path / "job.yaml").write_text(
        f"model: {{name: {warm_model}}}\ndata: {{train: prompts.jsonl}}\nrounds: 2\nsteps_per_round: 15\n"
        "sampling: {max_new_tokens: 28, temperature: 1.3}\noptimizer: {learning_rate: 2e-3}\n"
        "rewards: [{kind: function, path: 'rewards.py:reward_len'}]\n"
    )
    status = train(tmp_path / "job.yaml", tmp_path / "run", direct=True)
    first, last = (
        tables(tmp_path / "run", f"{step}/sample/rollouts").completion.str.len().mean()
        for step in ("round-001/step-0001", "round-002/step-0015")
    )
    assert last < first - 8
    assert status.rounds[-1].heldout_accuracy is None


def test_think_opened_by_the_prompt_reaches_the_rewards(small, tmp_path):
    overrides = [
        *small,
        "rounds=1",
        "data.prompt_template='{prompt}<think>'",
        "rewards=[{kind: math_answer}, {kind: format}]",
    ]
    train("tiny", tmp_path, overrides, direct=True)
    assert tables(tmp_path, "*/*/sample/rollouts").opens_think.all()
    assert not tables(tmp_path, "*/*/score/scores").correct.any()
