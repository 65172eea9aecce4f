import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from places import CASES
from runs import GSM8K, needs_gsm8k, write_jsonl

from grpo_flow.grpo_stages.rewards.math import checker as checker_module
from grpo_flow.grpo_stages.rewards.math.checker import AnswerChecker
from grpo_flow.grpo_stages.rewards.math.extraction import final_answer
from grpo_flow.grpo_stages.rewards.math.numbers import plain_number
from grpo_flow.grpo_stages.rewards.math.references import reference_answer

ANSWERS_FILE = CASES / "answers.jsonl"
ANSWERS = [json.loads(line) for line in ANSWERS_FILE.read_text().splitlines()]

RIGHT = [
    ("1234567", "So it costs $1,234,567."),
    ("1{,}000", "The answer is 1 000."),
    ("#### 2500", r"\boxed{2{,}500}"),
    ("#### 5", r"\boxed{\$5.00}"),
    ("#### -3", "The balance is -$3."),
    ("12", "It costs €12."),
    (r"\$18.90", "The answer is 18.9 dollars."),
    ("0.5", r"The answer is $\dfrac{1}{2}$."),
    (r"\frac12", r"\boxed{0.5}"),
    ("2.75", "The answer is 2 3/4 cups."),
    ("2.5", "She needs 2½ cups."),
    (r"-\frac{3}{4}", r"\boxed{\frac{-3}{4}}"),
    ("0.00012", "The answer is 1.2e-4."),
    ("3000000", "The answer is 3 million."),
    ("0.35", "The answer is 35%."),
    ("#### 40", "That is 40 percent of them."),
    ("#### 63", "The area is 63 m²."),
    ("#### 63", r"\boxed{63 \text{ cm}^2}"),
    ("#### 60", "The answer is 60 km/h."),
    ("#### 12", "The answer is 12kg."),
    (r"90^{\circ}", "The angle is 90°."),
    ("#### 7", "**Answer:** 7"),
    ("#### 7", "The answer is *7*."),
    ("#### 7", "#### Step 1\n3 + 4\n\n#### Final Answer\n\n7"),
    ("#### 7", "#### 1. Add them\n3 + 4 = 7"),
    ("#### 27", "The answer is 12 + 15 = 27 dollars."),
    ("#### 27", "The answer is 27, because 12 plus 15 makes it."),
    ("#### 21", "The answer is 21, not 22."),
    ("#### 21", "It is not 20. The answer is 21."),
    ("#### 19", "Dev now has 14 + 5 = 19 marbles."),
    ("#### 9", "x = 12 - 3 = 9"),
    ("#### 9", "9"),
    ("#### 9", "#### 9\nThis took 3 steps and 12 minutes."),
    ("#### 9", r"\boxed{9}. Wait, let me check: 3 * 3 is 9, so there is no mistake."),
    ("#### 9", r"I will put it in \boxed{}. It is \boxed{9}."),
    ("#### 9", r"<answer> The total is \boxed{9}. </answer>"),
    ("#### 9", "<answer>\n9 apples\n</answer>"),
    ("#### 9", "Perhaps 8?</think>It is 9."),
    ("#### 9", "The answer is 8. Actually, I miscounted. The answer is 9."),
    ("#### 9", r"\boxed{8}. No, that is wrong: it is 9."),
    ("#### 9", "<answer>8</answer> Sorry, I made a mistake. <answer>9</answer>"),
    ("#### 9", "\\boxed{9}\n#### 9"),
    ("#### 9", r"\boxed 9"),
    ("0.75", "The answer is 0.75 or 3/4."),
    (r"We get $\boxed{\frac{\pi}{2}}$ as the angle.", r"The answer is \(\pi/2\)."),
    (r"2\sqrt{2}", r"So the side is $\sqrt{8}$."),
    (r"2\sqrt{2}", "The answer is 2√2."),
    ("x^2+2x+1", r"\boxed{(x+1)^2}"),
    ("(1, 2)", r"\boxed{\left(1,2\right)}"),
    (r"\{1,2,3\}", r"\boxed{\{3,2,1\}}"),
    (r"(-\infty, 3]", r"\boxed{(-\infty,3]}"),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\boxed{\begin{pmatrix}1\\ \frac{4}{2}\end{pmatrix}}"),
    ("1024", r"\boxed{2^{10}}"),
    (r"\text{Evelyn}", "The answer is Evelyn."),
    ("B", r"\boxed{\text{B}}"),
    ("72", "The answer is 70. Actually, it is 72."),
    ("72", r"I first got \boxed{70}, but that double counts. The right result is \boxed{72}."),
    ("72", "She has 72 apples, not 70."),
    ("27", r"Step 1 gives \boxed{12}. Final answer: \boxed{27}"),
    ("-14", "The answer is negative 14."),
    ("67", "Answer: She starts with 60 apples. She buys 7 more. So she has 67 apples."),
    ("67", "Final answer:\n- _67_"),
    ("7", "The answer is 7 incorrect answers."),
    ("91", "\\boxed{91}\n\nA common mistake is to forget the last row. This may be checked in 2 ways."),
    ("200", "On day 3, 200 people came."),
    ("63", r"The area is 63 \(\text{cm}^2\)."),
    ("86", "The answer is US$86."),
    ("36", r"\boxed{3 \text{ dozen}}"),
    (r"\frac{3}{8}", "The probability is 3 / 8."),
    (r"5\sqrt{3}", r"The side has length 5\sqrt{3}."),
]
WRONG = [
    ("#### 234", "The answer is 1,234."),
    ("#### 5", "The answer is 0.5."),
    ("#### 5", "The answer is 5 million."),
    ("#### 3", "The answer is 3/8."),
    ("#### 8", "It comes to 3/8."),
    ("#### 2", "The area is 63 m^2."),
    ("#### 2", r"The answer is 2\pi."),
    ("#### 5", r"The answer is 5\sqrt{3} metres."),
    ("#### 3", r"So the side is 5\sqrt{3} metres."),
    ("#### 5", r"\boxed{5x}"),
    ("2xy", r"\boxed{2}"),
    ("5", "So we get 5x."),
    ("5", "The answer is 5 squared."),
    ("3", "The answer is 3 and a half."),
    ("14", "The answer is minus 14."),
    ("60", "Answer: She starts with 60 apples. She buys 7 more. So she has 67 apples."),
    ("#### 5", "He now has 14 + 5"),
    ("#### 12", r"\boxed{1 2}"),
    (r"\frac{1}{3}", r"\boxed{0.333333}"),
    (r"\sqrt{2}", r"\boxed{1.414214}"),
    ("10^{-30}", r"\boxed{2 \cdot 10^{-30}}"),
    ("10^{40}", r"\boxed{10^{40}+1}"),
    ("(1, 2)", r"\boxed{(2, 1)}"),
    (r"\text{Evelyn}", r"\boxed{\text{Nylvee}}"),
    *(
        ("#### 21", text)
        for text in [
            "The answer is 21 or 22.",
            "The answer is 21. Or maybe 22.",
            "The answer is 21, 22, 23.",
            "It could be 19, 20, 21.",
            "It is between 20 and 21.",
            "Somewhere in 20-21 days.",
            "Maybe 20. Maybe 21.",
            "19 20 21",
            "19\n20\n21",
            r"20 or \boxed{21}",
            r"\boxed{21} or 22",
            r"\boxed{20, 21}",
            r"\boxed{20 \text{ or } 21}",
            r"\boxed{\pm 21}",
            "\\boxed{20}\n\\boxed{21}",
            "\\boxed{21}\n#### 20",
            "#### 20\n#### 21",
            "The answer is 20. The answer is 21.",
            "<answer>20 or 21</answer>",
            r"\boxed{21}. Wait, I missed one. \boxed{22}",
            r"\boxed{21}. That is wrong.",
            r"\boxed{21}, but the answer is 22.",
            "It isn't 21.",
            r"It cannot be \boxed{21}.",
            "There are more than 21.",
            "Could it be 21?",
            r"Is the answer \boxed{21}?",
            "Final answer: 19\nFinal answer: 20\nFinal answer: 21",
            r"\boxed{21}. Wait, I missed a pair, so it is 23.",
            "<answer>21</answer> That is wrong. The answer is 48.",
            r"\boxed{1=2=3=21}",
            r"\boxed{x=20 \lor x=21}",
            "The answer is 21, unless it is 22.",
            r"The answer is 20. \boxed{21}",
            "Possible values:\n- 19\n- 20\n- 21",
            "The answer is at least 21.",
            "The answer is 21 or more.",
            "I don't think the answer is 21.",
            "21 is not the answer.",
            "<think>The answer is 21.</think>",
            "<think>The answer is 21.</think>I do not know.",
            r"<think>\boxed{21}",
            r"\boxed{21",
            r"\boxed{21!}",
        ]
    ),
]


@pytest.fixture(scope="module")
def checker():
    with closing(AnswerChecker()) as checker:
        yield checker


@pytest.mark.parametrize("case", ANSWERS, ids=lambda case: case["id"])
def test_labelled_cases(checker, case):
    assert checker.check(case["gold"], case["completion"]).correct is case["correct"]


@pytest.mark.parametrize(("gold", "completion"), RIGHT + WRONG)
def test_more_cases_of_each_kind(checker, gold, completion):
    assert checker.check(gold, completion) == ((gold, completion) in RIGHT, None)


def test_a_cut_off_output_needs_a_marked_answer(checker):
    assert not checker.check("19", "14 + 5 = 19, and then", finished=False).correct
    assert checker.check("19", "#### 19\nand then", finished=False).correct


def test_thinking_that_the_template_opened_counts_as_open(checker):
    assert not checker.check("4", r"Try \boxed{4}", opens_think=True).correct
    assert checker.check("4", r"Try 3.</think>\boxed{4}", opens_think=True).correct


@pytest.mark.parametrize(
    "gold",
    [None, "", " ", "n/a", "???", "#DIV/0!", "7-", "see the appendix", "####", r"\boxed{}", r"\frac{1}{2"],
)
def test_an_unreadable_gold_is_known_at_load_and_earns_nothing(checker, gold):
    assert reference_answer(gold) is None
    assert checker.check(gold, rf"\boxed{{{gold}}}").correct is None


spellings = st.sampled_from(["{}", "{:,}", "{}.00", "${:,}", "**{}**", r"\frac{{{}}}{{1}}", "{} apples"])
frames = st.sampled_from(
    [r"So \boxed{%s}.", "#### %s", "The answer is %s.", "<answer>%s</answer>", "She has %s."]
)


@given(st.integers(0, 10**30), st.integers(0, 10**30), spellings, frames)
def test_the_final_number_is_found_and_a_draft_never_counts(checker, number, draft, spelling, frame):
    completion = f"<think>{frame % draft}</think>{frame % spelling.format(number)}"
    assert checker.check(str(number), completion).correct
    assert checker.check(str(draft), completion).correct == (draft == number)


@given(st.lists(st.integers(0, 99), min_size=2, max_size=4, unique=True), frames, st.booleans())
def test_no_hedge_earns_anything(checker, numbers, frame, inside):
    hedge = frame % " or ".join(map(str, numbers)) if inside else " or ".join(frame % n for n in numbers)
    assert not any(checker.check(str(number), hedge).correct for number in numbers)


@given(st.fractions())
def test_fractions_are_read_exactly(value):
    for text in (str(value), rf"\frac{{{value.numerator}}}{{{value.denominator}}}"):
        assert plain_number(text).value == Fraction(value)


pieces = [
    r"\boxed{",
    "}",
    "{",
    "####",
    "<answer>",
    "</answer>",
    "<think>",
    "</think>",
    "answer is ",
    "$",
    "\\",
]
pieces += [
    "万",
    "億",
    "三",
    "十",
    "点",
    "分の",
    "時",
    "割",
    "答えは",
    "か",
    "seven",
    " hundred",
    " pm",
    ":",
    ";",
    "(B)",
]
pieces += ["1", "0", ",", ".", "/", "e", "-", "^", "%", " ", "\n", "or", "²", "٣", r"\frac", "=", "wrong"]


@given(st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=25).map("".join))
def test_no_text_breaks_the_extractor(text):
    for answer in (final_answer(text), reference_answer(text)):
        assert answer is None or answer.strip()
        plain_number(answer or text)


@pytest.mark.parametrize(
    "piece",
    [
        r"\boxed{",
        r"\boxed{1} ",
        "<answer>",
        "#### 1 ",
        "answer is ",
        "9",
        "1,",
        "$",
        " ",
        "万",
        "1万",
        "one ",
        "(",
        "答",
    ],
)
def test_a_degenerate_repetition_is_graded_without_an_error(checker, piece):
    assert checker.check("7", piece * 20_000) == (False, None)


def test_verdicts_are_the_same_off_the_main_thread():
    def grade():
        with closing(AnswerChecker()) as own:
            verdicts = [own.check(r"5\sqrt{3}", rf"\boxed{{\sqrt{{{n}}}}}") for n in (75, 76)]
        return threading.current_thread() is threading.main_thread(), verdicts

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grade).result() == (False, [(True, None), (False, None)])


def test_a_checker_that_hangs_is_replaced_and_the_error_is_counted(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(checker_module, "CHECK_SECONDS", 2.0)
    rows = [
        {"gold": "12", "completion": r"\boxed{(10^{9})!}"},
        {"gold": 1.50, "completion": r"\boxed{\sqrt{9}/2}", "id": 7},
    ]
    code, output, notices = cli("grade", write_jsonl(tmp_path / "rows.jsonl", rows))
    assert code == 0
    assert list(map(json.loads, output.splitlines())) == [
        rows[0] | {"correct": False},
        rows[1] | {"correct": True},
    ]
    assert "1 row(s) are graded wrong because the checker" in notices


def test_grade_refuses_a_row_without_its_keys_before_any_output(tmp_path, cli):
    code, output, error = cli("grade", write_jsonl(tmp_path / "rows.jsonl", [ANSWERS[0], {"gold": "1"}]))
    assert (code, output) == (2, "")
    assert "line 2" in error


@needs_gsm8k
def test_every_gsm8k_solution_matches_its_own_gold_and_no_other(checker):
    lines = [
        line for split in ("train", "test") for line in (GSM8K / f"{split}.jsonl").read_text().split("\n")
    ]
    solutions = [json.loads(line)["answer"] for line in lines if line]
    numbers = [int(solution.rpartition("####")[2].replace(",", "")) for solution in solutions]
    assert len(solutions) == 8792
    for index, solution in enumerate(solutions):
        other = next(back for back in range(index - 1, index - 99, -1) if numbers[back] != numbers[index])
        assert checker.check(solution, solution) == (True, None), solution
        assert checker.check(solutions[other], solution) == (False, None), solution
