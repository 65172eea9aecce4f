import math
import re

import pytest

from grpo_flow.configs.example_tools import calculate
from grpo_flow.grpo_stages.data.readers.tasks import generate


def numbers(row):
    return [int(number) for number in re.findall(r"\d+", row["prompt"])]


@pytest.mark.parametrize("task", ["sums", "word_problems"])
def test_train_and_test_share_no_set_of_numbers_and_the_answers_are_right(task):
    train, test = generate(task, "train", None), generate(task, "test", None)
    assert len(test) >= 200
    assert not {tuple(sorted(numbers(row))) for row in train} & {tuple(sorted(numbers(row))) for row in test}
    for row in train + test:
        first, *rest = numbers(row)
        assert int(row["answer"]) == (first - rest[0] if "gives away" in row["prompt"] else first + sum(rest))
        assert row["solution"].endswith(f" {row['answer']}")


def test_the_calls_in_the_products_solutions_give_their_results():
    train, test = (generate("products_with_calls", split, 200) for split in ("train", "test"))
    assert not {row["prompt"] for row in train} & {row["prompt"] for row in test}
    assert all(int(row["answer"]) == math.prod(numbers(row)) for row in train)
    calling = [row for row in train if isinstance(row["solution"], list)]
    assert 30 < len(calling) < 70
    for row in calling:
        call, result, _ = row["solution"]
        assert calculate(**call["tool_calls"][0]["arguments"]) == result["content"] == row["answer"]


@pytest.mark.parametrize(("expression", "value"), [(" -(1 + 2) * 4", "-12"), ("7/2", "3.5"), ("8/2", "4")])
def test_the_calculator_does_arithmetic(expression, value):
    assert calculate(expression) == value


@pytest.mark.parametrize("expression", ["9**9**9", "print(1)", "'a' * 9", "1 +"])
def test_the_calculator_does_nothing_else(expression):
    with pytest.raises((ValueError, SyntaxError)):
        calculate(expression)
