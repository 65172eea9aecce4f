"""Answers that are more than a plain number in English: times, parts, choices, words, and other languages."""

import json
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from places import CASES
from runs import write_jsonl

from grpo_flow.grpo_stages.rewards.math.checker import AnswerChecker

REPORTED = list(map(json.loads, (CASES / "reported_answers.jsonl").read_text().splitlines()))
# Each line has an output, then the reference answers for which it is right, and those for which it is not.
TABLE = r"""
It is 6 or $\boxed{7}$ | | 6 ¦ 7
So $x = 6$ or $x = \boxed{7}$. | | 7
Then 2x = 10, or x = 5. | 5 | 10
We get $\frac{y}{2} = 4$, or $y = \boxed{8}$. | 8 | 4
That is 36 inches, or 3 feet. | 3 | 36
It takes \boxed{4} hours, or 240 minutes. | 4 | 240
It takes 3 hours or \boxed{4} hours. | | 4
The area is $6 \times 7$, or \boxed{42}. | 42 | 7
The sum is 17+13 or \boxed{31}. | | 31
Answer: 20 - 6 = 14. 14 * 2 = 28. The answer is 28. | 28 | 14
Answer: 5 boxes hold 20 pens. | 20 | 5
Answer: 14, because 20 - 6 = 14. | 14 | 6
Answer: 14 dollars⏎I checked it 2 times. | 14 | 2
Answer: 36 eggs after 3 days | 36 | 3
With \boxed{?} + \boxed{\quad} + \boxed{\_\_} = 9: \boxed{3} | 3 | 9
She has 36 eggs after 3 days. | 36 eggs | 3 ¦ 3 eggs
She has 1 egg in 3 boxes. | 1 (eggs) | 3
He earns $36 over these 3 weeks. | | 3
He sells the 3 cakes for $36. | 36 | 3
After 3 days she has 36 eggs. | 36 | 3
Adding 3 and 4 results in 7. | 7 | 4
She has 27 apples (12 + 15 = 27). | 27 | 15
He had 5 apples, and now has 3. | 3 | 5 apples
The answer is seven. | 7 ¦ seven | 6
\boxed{\text{twenty-one}} | 21 | 20 ¦ 1
3 + 4 is seven | 7 | 4
Seven apples remain. | 7 |
She has one apple. | 1 |
No one knows. | | 1
So she has 18. That is one possible way. | 18 | 1
The total is 18 for the two of them. | 18 | 2
The answer is seven or eight. | | 7 ¦ 8
The answer is 7 or eight. | | 7 ¦ 8
The answer is two thousand five hundred and six. | 2506 | 2000 ¦ 2
The answer is two thirds. | 2/3 | 2
The answer is two and a half. | | 2
The answer is 3 plus 4 apples. | | 3
They arrive at 8:40. | 8:40 ¦ 08:40 | 40 ¦ 8 ¦ 2:10
The answer is 8:40 in the evening. | 20:40 ¦ 8:40 PM | 8 ¦ 8:40 am
The answer is 6 p.m. We are done. | 6:00 pm ¦ 18:00 ¦ 6 | 6 a.m.
\boxed{12:30\text{ AM}} | 0:30 | 12:30 pm
\boxed{\frac{5}{12}} | 5:12 | 10:24
\boxed{2:4} | 1:2 | 1:02
The answer is 2 hours and 30 minutes. | 150 ¦ 2 h 30 min | 2 ¦ 30
\boxed{3; 8} | 3;8 ¦ 8, 3 | 8;3 ¦ 3 ¦ 3;8;1
\boxed{3, 8} | $3$;$8$ | $8$;$3$
\boxed{1, 6} | 6, 1 ¦ \{1,6\} ¦ 1 or 6 | 1, 1 ¦ 1, 6, 7
So $x=\boxed{1}$ or $x=\boxed{6}$. | 6, 1 | 6 ¦ 1
The answer is x = 1 or x = 6. | 1, 6 | 6 ¦ 1
\boxed{y=2, x=1} | x=1, y=2 | x=2, y=1
\boxed{2, 1} | | $x=\boxed{1}$ and $y=\boxed{2}$
\boxed{\pm 6} | -6, 6 | 6
\boxed{1 \pm \sqrt{2}} | 1-\sqrt{2}, 1+\sqrt{2} | 1+\sqrt{2}
\boxed{6} | First \boxed{1}. Then \boxed{6}. | \boxed{1} or \boxed{6}
\boxed{0.5} | \boxed{0.5} or \boxed{1/2} |
\boxed{1,234} | 1234 ¦ \1,234 | 234
The answer is (B) 16 apples, as shown. | B ¦ 16 ¦ (B) 16 | A ¦ (B) 17 ¦ (C) 16
The answer is B because 4 * 4 = 16. | B | A
The answer is option C. | C ¦ (c) | B
The answer is $\textbf{(B)}\ \boxed{16}$. | B ¦ 16 | C
The answer is 16. \boxed{\text{(B) } 16} | B | C
\boxed{\text{C. Paris}} | C | B
\boxed{(A) \text{ or } (B)} | | A ¦ B
The answer is A, B or C. | | A ¦ C
\boxed{A} or B | | A
\boxed{\sqrt{8}} | \textbf{(D)}\ 2\sqrt{2} | D
\boxed{Mars} | ["\\text{Ares}", "\\text{Mars}"] | ["\\text{Ares}", "7"]
\boxed{7} | ["6", "7"] | [6, 7]
答えは1億2,000万円です。 | 120000000 ¦ 1.2億 | 1 ¦ 2000
答えは3千円になります。 | 3000 | 3
答えは二十三人です。 | 23 ¦ 23人 | 3 ¦ 20
答え：三分の一 | 1/3 | 3 ¦ 1
答えは2と3分の1です。 | 7/3 | 2
答えは3割5分です。 | 35% ¦ 0.35 | 3
答えは25パーセントです。 | 0.25 | 2
答えは2√2です。 | \sqrt{8} | 2
答えはルート2です。 | \sqrt{2} | 2
答えは3の2乗です。 | | 3 ¦ 2
答えは午後3時半です。 | 15:30 ¦ 3時30分 | 3 ¦ 午前3時30分
答えは2時間30分です。 | 150分 | 2 ¦ 30
答えは「12 cm」です。 | 12 |
【答え】約16㎞ | 16 |
１２×３＝３６なので、全部で３６個です。 | 36 | 12
全部で20個（4袋分）です。 | 20個 | 4
240分、または\boxed{4}時間です。 | 4 | 240
答えは8ではなく9です。 | 9 | 8
答えは8です。すみません、間違えました。答えは9です。 | 9 | 8
答えは8です。答えは9です。 | | 8 ¦ 9
答えは8個か9個です。 | | 8 ¦ 9
答えは八か九です。 | | 8 ¦ 9
答えは8〜9です。 | | 8 ¦ 9
8、9、10 | | 8 ¦ 10
答えは9個以上です。 | | 9
答えは9ですか？ | | 9
\boxed{9ではない} | | 9
答えはBです。 | B | A
答えはAかBです。 | | A ¦ B
\boxed{\text{三角形}} | \text{三角形} | 3
答案是5千米。 | 5 | 5000
答案是3万5千元。 | 35000 | 3
答案为两百零五。 | 205 | 2
答案是三点五米。 | 3.5 | 3
答案是百分之三十五。 | 35% | 100
答案是四分之三。 | 3/4 | 4
答案是负8。 | -8 | 8
答案是±8。 | 8或-8 | 8
答：3个盒子里一共有18个苹果。 | 18 ¦ 18(个) | 3
答：小明有5个苹果。 | 5 |
故选：D。 | D | A
答案是8或者9。 | | 8 ¦ 9
答案是8还是9 | | 8 ¦ 9
答案不是9。 | | 9
答案不是8，而是9。 | 9 | 8
答案是8。不对，答案是9。 | 9 | 8
答案是20多。 | | 20
"""
LINES = [[cell.strip() for cell in line.split("|")] for line in TABLE.strip().splitlines()]


@pytest.fixture(scope="module")
def checker():
    with closing(AnswerChecker()) as checker:
        yield checker


@pytest.mark.parametrize("case", REPORTED, ids=lambda case: case["kind"])
def test_reported_cases(checker, case):
    assert checker.check(case["gold"], case["completion"]) == (case["expected"], None)


@pytest.mark.parametrize(("output", "right", "wrong"), LINES)
def test_more_cases_of_each_kind(checker, output, right, wrong):
    expected = {gold: golds is right for golds in (right, wrong) for gold in golds.split(" ¦ ") if gold}
    assert {gold: checker.check(gold, output.replace("⏎", "\n")).correct for gold in expected} == expected


def in_kanji(number):
    for size, sign in {10**8: "億", 10**4: "万", 1000: "千", 100: "百", 10: "十"}.items():
        if number >= size:
            many, rest = divmod(number, size)
            return (in_kanji(many) if many > 1 or size >= 10**4 else "") + sign + in_kanji(rest)
    return " 一二三四五六七八九"[number].strip()


@given(st.integers(1, 10**12 - 1))
def test_any_number_in_kanji_is_read(checker, number):
    many, rest = divmod(number, 10**4)
    for spelt in (in_kanji(number), f"{many}万{rest or ''}" if many else rest):
        assert checker.check(str(number), f"答えは{spelt}円です。").correct
        assert not checker.check(str(number + 1), f"答えは{spelt}円です。").correct


def test_grade_prints_text_as_it_is(tmp_path, cli):
    rows = [{"gold": "7人", "completion": "答えは7人です。"}, {"gold": "1", "completion": "\ud800"}]
    shown = cli("grade", write_jsonl(tmp_path / "rows.jsonl", rows))[1]
    assert "答えは7人です。" in shown
    assert [json.loads(line)["correct"] for line in shown.splitlines()] == [True, False]


def test_it_knows_which_gold_answers_it_cannot_read(checker):
    assert all(
        map(checker.can_read, [r"\1,200", r"\sqrt{2}", "4:20", "(B) 3", "1; x^2", r"\text{Mars}", "7人"])
    )
    assert not any(map(checker.can_read, [r"\frac{1}", "3 +* 4", "n/a"]))
