"""Generated tasks. A problem's numbers decide its split, so no sum is both trained on and tested."""

from collections.abc import Iterator
from itertools import accumulate, product
from typing import Any

from ....storage import UserError
from ...core.seeds import derive_seed

BLANK_ROWS = 1000
_NAMES = ["Ana", "Ben", "Cara", "Dev", "Eli", "Fay", "Gus", "Hana", "Ivan", "Jo", "Kim", "Leo"]
_THINGS = ["apples", "books", "coins", "eggs", "marbles", "pencils", "shells", "stamps"]
_OPENINGS = [
    *("The new {} has", "I thought this {}", "As for the {}, we", "My friend said the {}", "What a {}. It"),
    *("This {} is", "The {} was", "Review of the {}: it", "After the {}, I", "Honestly, the {}"),
]
_SUBJECTS = [
    *("album", "book", "cafe", "camera", "concert", "course", "film", "game", "hotel", "laptop"),
    *("meal", "movie", "museum", "novel", "phone", "play", "restaurant", "series", "show", "trip"),
]


def _is_test(*numbers: int) -> bool:
    return derive_seed(*sorted(numbers)) % 5 == 0


def _sums(test: bool) -> Iterator[dict[str, str]]:
    """Yield sums of four terms, such as `6+5+4+1=`.

    That sum's solution has the lines `6+5=11`, `11+4=15`, `15+1=16` and `#### 16`.
    """
    for terms in product(range(1, 7), repeat=4):
        if _is_test(*terms) == test:
            totals = list(accumulate(terms))
            steps = [f"{totals[index]}+{term}={totals[index + 1]}\n" for index, term in enumerate(terms[1:])]
            solution = f"{''.join(steps)}#### {totals[-1]}"
            yield {"prompt": "+".join(map(str, terms)) + "=", "answer": str(totals[-1]), "solution": solution}


def _sums_with_slips(test: bool) -> Iterator[dict[str, str]]:
    """Yield the same sums with faulty solutions: adding a 5 or a 6 gives one too many, 6 times in 10."""
    for row in _sums(test):
        total, *terms = map(int, row["prompt"][:-1].split("+"))
        solution = ""
        for index, term in enumerate(terms):
            slip = term >= 5 and derive_seed(row["prompt"], index) % 10 < 6
            solution += f"{total}+{term}={total + term + slip}\n"
            total += term + slip
        yield row | {"solution": f"{solution}#### {total}"}


def _word_problems(test: bool) -> Iterator[dict[str, str]]:
    for a, b, name, things in product(range(2, 16), range(2, 10), _NAMES, _THINGS):
        if _is_test(a, b) != test:
            continue
        question = f"How many {things} does {name} have now?"
        stories = [(f"{name} has {a} {things} and gets {b} more.", f"{a} + {b}", a + b)]
        if a > b:
            stories.append((f"{name} has {a} {things} and gives away {b}.", f"{a} - {b}", a - b))
        for story, working, answer in stories:
            solution = f"{working} = {answer}"
            yield {"prompt": f"{story} {question}", "answer": str(answer), "solution": solution}


def _products(test: bool) -> Iterator[dict[str, Any]]:
    for a, b in product(range(101, 1000, 3), range(12, 100)):
        if _is_test(a, b) == test:
            yield {"prompt": f"What is {a} times {b}?", "answer": str(a * b), "solution": f"It is {a * b}."}


def _products_with_calls(test: bool) -> Iterator[dict[str, Any]]:
    """Yield the same products. One solution in four calls the tool `calculate` before it answers."""
    for row in _products(test):
        if derive_seed("calls", row["prompt"]) % 4 == 0:
            expression = row["prompt"].removeprefix("What is ").rstrip("?").replace(" times ", "*")
            call = {"name": "calculate", "arguments": {"expression": expression}}
            row["solution"] = [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": row["answer"]},
                {"role": "assistant", "content": row["solution"]},
            ]
        yield row


def _reviews(test: bool) -> Iterator[dict[str, str]]:
    """Yield the first words of reviews, which have no answers. The test split is a part of the other."""
    for opening, subject in product(_OPENINGS, _SUBJECTS):
        if not test or derive_seed(opening, subject) % 5 == 0:
            yield {"prompt": opening.format(subject)}


def generate(task: str, split: str, size: int | None) -> list[dict[str, Any]]:
    """Return the first `size` problems of a task's split, or all of them if `size` is None.

    Every run gets the same rows in the same order, so that runs can be compared.
    """
    tasks = {
        "sums": _sums,
        "sums_with_slips": _sums_with_slips,
        "word_problems": _word_problems,
        "products": _products,
        "products_with_calls": _products_with_calls,
        "reviews": _reviews,
        "blank": lambda _: ({"prompt": ""} for _ in range(size or BLANK_ROWS)),
    }
    rows = list(tasks[task](split == "test"))
    if size is not None and size > len(rows):
        raise UserError(f"The task {task} has {len(rows)} {split} problems. Lower data.{split}.size.")
    return sorted(rows, key=lambda row: derive_seed(row["prompt"]))[:size]
