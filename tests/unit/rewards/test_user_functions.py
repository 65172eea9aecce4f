from contextlib import closing

import pytest
from reward_calls import PROGRESS, call, output

from grpo_flow.flows.api import check
from grpo_flow.grpo_stages.config import Function
from grpo_flow.grpo_stages.rewards import rules
from grpo_flow.grpo_stages.rewards.functions.user_function import UserFunction
from grpo_flow.grpo_stages.rewards.math.symbolic import equivalent
from grpo_flow.grpo_stages.rewards.retries import values_from
from grpo_flow.storage import UserError

CHAT = [{"role": "user", "content": "p"}]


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


def test_stored_errors_keep_the_words_that_audits_of_old_runs_compare(tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions, **_): return [[1, 2]]")
    with closing(UserFunction(Function(path=f"{tmp_path}/mine.py:f", on_error="skip"))) as function:
        (value,) = values_from(function, [output("a")], PROGRESS)
    assert value.error == (
        "returned a list for one output, which is not a number (step rewards need `per_step: true`)"
    )
    with pytest.raises(ValueError, match=r"^math-verify cannot read the gold$"):
        equivalent("", "1")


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
    source, outputs = "def f(completions): return [1 / (len(completions) - 2)]", [output("a"), output("b")]
    with pytest.raises(UserError, match="on the 2 rollouts from id-a on"):
        call(tmp_path, source, outputs)
    assert call(tmp_path, source, outputs, on_error="skip") == [None, None]


def test_a_random_function_repeats(tmp_path):
    source = "import random\ndef f(**_): return [random.random() + hash('a') % 7]"
    assert call(tmp_path, source, [output("a")]) == call(tmp_path, source, [output("a")])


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
