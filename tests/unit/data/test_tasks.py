import re

import pytest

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
