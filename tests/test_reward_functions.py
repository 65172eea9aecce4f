import json
import signal
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from processes import finish, start, wait_for
from runs import manifest, manifests, table, tables, write_jsonl

from grpo_flow.flows.api import check, train
from grpo_flow.grpo_stages.config.sections.rewards import Function
from grpo_flow.grpo_stages.rewards import rules
from grpo_flow.grpo_stages.rewards.functions.user_function import TrainerState, UserFunction
from grpo_flow.grpo_stages.rewards.outputs import RewardInput
from grpo_flow.storage import UserError, read_status

PROGRESS = TrainerState(seed=1, global_step=5, max_steps=9)
CHAT = [{"role": "user", "content": "p"}]


def output(text, prompt="p", gold="4", columns=None, **changes):
    return RewardInput(
        f"id-{text}", prompt, gold, columns or {}, text, [7] * len(text), True, False
    )._replace(**changes)


def call(tmp_path, source, outputs, name="f", **settings):
    (tmp_path / "mine.py").write_text(source)
    with closing(UserFunction(Function(path=f"{tmp_path}/mine.py:{name}", **settings))) as function:
        return [value.number for value in function(outputs, PROGRESS)]


def test_a_function_gets_trls_arguments(tmp_path):
    source = f"""
def f(prompts, completions, completion_ids, level, trainer_state, log_metric, scale, **rest):
    assert prompts == ["p", {CHAT}]
    assert completions == ["a", [{{"role": "assistant", "content": "bb"}}]]
    assert (completion_ids, level, rest["tags"]) == ([[7], [7, 7]], [3, None], [None, ["x"]])
    log_metric("anything", 1)
    return [scale * trainer_state.global_step, None]
"""
    outputs = [output("a", columns={"level": 3}), output("bb", CHAT, columns={"tags": ["x"]})]
    assert call(tmp_path, source, outputs, kwargs={"scale": 2}) == [10, None]


@pytest.mark.parametrize(
    "source",
    [
        "def f(completions): return (len(c[0]['content']) for c in completions)",
        "import asyncio\nasync def f(completions, **_):\n await asyncio.sleep(0)\n return [1, 2]",
        "import numpy\ndef f(**_): return numpy.array([1, 2], 'float32')",
        "class F:\n def __call__(self, completions, **_): return [True, 2]\nf = F()",
        "def f(data_source, solution_str, ground_truth, extra_info=None):\n"
        " assert (data_source, ground_truth, extra_info) == ('gsm8k', [4], {'index': 0})\n"
        " return {'score': len(solution_str), 'note': 'more'}",
        "def f(solution_str, ground_truth, **rest): return len(solution_str) + 9 * ('prompts' in rest)",
        "async def f(solution_str, ground_truth): return len(solution_str)",
        (
            "def f(data_sources, solution_strs, ground_truths, extra_infos): return list(map(len, "
            "solution_strs))"
        ),
    ],
)
def test_the_forms_that_trl_and_verl_take(tmp_path, source):
    columns = {"data_source": "gsm8k", "reward_model": {"ground_truth": [4]}, "extra_info": {"index": 0}}
    assert call(tmp_path, source, [output(text, CHAT, columns=columns) for text in ("a", "bb")]) == [1, 2]


FAULTS = {
    "raise": ("1 / 0", r"raised ZeroDivisionError: division by zero \(.*mine.py, line 3\)"),
    "hang": ("10 ** 10 ** 9", "took more than 1 s"),
    "exit": ("sys.exit(3)", "exited with code 3"),
    "hard exit": ("os._exit(4)", "exited with code 4"),
    "signal": ("os.kill(os.getpid(), 11)", "was killed by signal 11"),
    "memory": ("[b'x' * 2**24 for _ in range(200)]", "used more than 200 MB"),
    "infinity": ("float('inf')", "returned inf"),
    "text": ("'1.0'", "returned '1.0', which is not a number"),
}


def faulty(fault):
    return (
        f"import os, sys\ndef f(completions, **_):\n"
        f" return [{FAULTS[fault][0]} if c == 'bad' else 1 for c in completions]"
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_names_the_function_and_the_rollout_or_is_skipped(tmp_path, fault):
    outputs = [output(text) for text in ("a", "bad", "c")]
    limits = {"timeout_seconds": 1} if fault == "hang" else {"memory_mb": 200}
    with pytest.raises(UserError, match=rf"mine\.py:f {FAULTS[fault][1]}.* on rollout id-bad"):
        call(tmp_path, faulty(fault), outputs, **limits)
    assert call(tmp_path, faulty(fault), outputs, on_error="skip", **limits) == [1, None, 1]


@pytest.mark.parametrize(
    ("returned", "words"), [("[1]", "1 values"), ("1.0", "1.0"), ("None", "None"), ("'ab'", "'ab'")]
)
def test_the_wrong_number_of_values_is_always_an_error(tmp_path, returned, words):
    with pytest.raises(UserError, match=rf"mine\.py:f returned {words} for the 2 rollouts"):
        call(tmp_path, f"def f(**_): return {returned}", [output("a"), output("b")], on_error="skip")


def test_a_failure_of_the_batch_alone_is_not_hidden(tmp_path):
    with pytest.raises(UserError, match="on none alone"):
        call(tmp_path, "def f(completions): return [1 / (len(completions) - 2)]", [output("a"), output("b")])


def test_a_random_function_repeats(tmp_path):
    source = "import random\ndef f(**_): return [random.random() + hash('a') % 7]"
    assert call(tmp_path, source, [output("a")]) == call(tmp_path, source, [output("a")])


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


def test_functions_are_found_beside_the_config_and_in_installed_modules(tmp_path, cli):
    (tmp_path / "job/pack").mkdir(parents=True)
    for name, text in {
        "pack/__init__.py": "",
        "pack/near.py": "ONE = 1",
        "pack/rewards.py": "from .near import ONE\nprint('noise')\ndef f(completions, ground_truth): pass",
        "verl_style.py": "import pack.near\ndef compute_score(solution_str): pass",
        "job.yaml": "model: scratch:32x1\ndata: {train: {task: sums}}\nrewards:\n"
        "- {kind: function, path: 'pack.rewards:f'}\n- {kind: function, path: verl_style.py}\n"
        "- {kind: function, path: 'os.path:join'}\n",
    }.items():
        (tmp_path / "job" / name).write_text(text)
    report = check(tmp_path / "job/job.yaml", ["rewards.2.path=json.decoder:py_scanstring"])
    assert report["rewards"] == ["f", "compute_score", "py_scanstring"]
    assert "rewards.py:f needs ground_truth, which" in report["warnings"][0]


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


@pytest.mark.parametrize(
    ("text", "opens_think", "expected"),
    [
        ("<think>a\nb</think>\n<answer>4</answer>", False, True),
        ("a</think><answer>4</answer>", True, True),
        ("a</think><answer>4</answer>", False, False),
        ("<think>a</think><answer>4</answer>", True, False),
        ("<think>a</think><answer>4</answer><answer>5</answer>", False, False),
        ("<think>a</think><answer> </answer>", False, False),
        ("<think>a</think><answer>4</answer> and more", False, False),
    ],
)
def test_format(text, opens_think, expected):
    assert rules.has_format(output(text, opens_think=opens_think)) is expected


def test_exact_match_and_length():
    def matches(text, ignore_case=False, **changes):
        return rules.exact_match(output(text, **{"gold": "New York"} | changes), ignore_case)

    assert matches(" New  York\n")
    assert matches("<think>Paris</think><answer>new york</answer>", ignore_case=True)
    assert not matches("new york")
    assert not matches("<answer>Paris</answer><answer>New York</answer>")
    assert not matches("New York", finished=False)
    assert matches("", gold=" ") is None
    assert [rules.length_reward(output("x" * size), 4, 10) for size in (1, 4, 9)] == [-0.3, 0, -0.5]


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


def test_the_documented_unit_test_reward(tmp_path):
    page = (Path(__file__).parents[1] / "docs/rewards.md").read_text()
    source = page.partition("## Example: unit tests")[2].split("```python\n")[1].partition("\n```\n")[0]
    replies = [
        "def add(a, b): return a + b",
        "def add(a, b): return a - b",
        "import sys; sys.exit(0)",
        "if 0: \\",
    ]
    outputs = [
        output(f"```python\n{reply}\n```", columns={"tests": ["assert add(1, 2) == 3"]}) for reply in replies
    ]
    assert call(tmp_path, source, outputs, name="passes_tests") == [1, 0, 0, 0]
