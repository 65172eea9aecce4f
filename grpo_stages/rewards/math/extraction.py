"""Extracting the one final answer from a rollout or a gold answer. docs/rewards.md states the rules."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .numbers import GOES_ON, NUMBER, normalise, plain_number, without_text_commands

MAX_ANSWER_CHARACTERS = 1000
_NEAR = 80  # How many characters around an answer are searched for a hedge. The bound keeps the time linear.

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\s*(?:(\{)|(?<= )([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL | re.IGNORECASE)
_HASHES = re.compile(r"(?<!#)####(?!#)\s*")
_PHRASE = re.compile(
    r"\b(?:answer(?: is\b:?| ?[:=]| (?:would|must|should) be\b)|final answer(?=\n))\s*(?:(?<=\n)- )?", re.I
)
_MATH = re.compile(
    r"\$\$(.{1,500}?)\$\$|\$(?! )([^$\n]{1,500})(?<! )\$(?!\d)|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]", re.S
)
_SENTENCE_END = re.compile(r"\n|\.(?:\s|$)|!\s|$")
_WORD = re.compile(
    r"(?<![\\A-Za-z])(?!(?:sqrt|sin|cos|tan|log|exp|inf)\b)(?:[^\W\d_]{3,}|or\b|is\b|[\u3040-\u9fff])"
)
_PROSE = re.compile(r"[^\W\d_]{2}|\d+[.)] +[^\W\d_]")
_BARE_LATEX = re.compile(r"\S{0,200}\\(?:sqrt|pi)\S{0,200}(?=\s*$)")
_LATEX_NAME = re.compile(r"\\(?:begin|end|operatorname)\{\w+\*?\}")
_TEXT_GROUP = re.compile(r"\\[a-z]+\{[^{}]*\}")
_RESULT = re.compile(r"[-+*/x^()\s\d.,$]*+(?:\\(?:times|div|cdot)[-+*/x^()\s\d.,$]*+)*+=\s*")

# These phrases take an answer back, even if no other answer follows.
_RETRACTION = re.compile(
    r"\b(?:(?:that|this|it|which|answer)(?:'s| is| was| seems| looks) (?:wrong|incorrect|a mistake|an error"
    r"|not (?:right|correct))|(?:I made an?|my) (?:mistake|error)|oops|scratch that)\b"
    r"|(?:^|[.!?]\s+|wait,? )no\b[,.!]",
    re.I,
)
# These phrases replace an answer with the number that follows.
_REPLACEMENT = re.compile(
    r"\b(?:actually|correct(?:ed|ion|ing)|I (?:missed|forgot|meant?)|mis(?:count|calcul|read)\w*|sorry"
    r"|it should (?:be|have)|(?:right|correct) (?:result|answer|total|value)|wait,? it(?:'s| is))\b",
    re.I,
)
# These phrases let a later marked answer differ from an earlier one.
_CORRECTION = re.compile(
    rf"{_RETRACTION.pattern}|{_REPLACEMENT.pattern}|\b(?:wait|wrong|mistake|incorrect|error|missed|forgot|instead"
    r"|should (?:be|have)|again|double[- ](?:count|check)"
    r"|re-?(?:check|calcul|comput|count|do)|revis|but (?:I|that))",
    re.I,
)
_FINAL = re.compile(r"\bfinal", re.I)
_DENIAL = re.compile(
    r"(?:(?:\bnot|n't|\bnever|\bcannot|\bthan|\banything but|\\neq?|!=|≠)(?: (?:be|equal|to|exactly))*"
    r"|(?:(?:\bnot|n't) (?:think|believe)|\bI doubt|\b(?:false|not true) that)[^.,;\n]*"
    r"|answer is at (?:least|most))[ $(\\*]*$",
    re.I,
)
_DENIAL_AFTER = re.compile(
    r"[ $*)\\]*(?:or [a-z]+(?:ty|teen)\b|is(?: not|n't) (?:the|right|correct)|or (?:more|less|fewer)\b|\?)"
)
_ALTERNATIVE = re.compile(
    r"\D{0,30}\b(?:(?:or|maybe|perhaps|possibly|alternatively|unless|otherwise)\b\D{0,20}"
    r"|(?:could|might|may)(?: also)? be[ $*]*)",
    re.I,
)
_LISTED = re.compile(r"[ $*]*(?:[,;|/-]|,? ?and|to)?[ $*]*")
_BULLET = re.compile(r" *(?:[-*•] )?")
_OPERATOR = re.compile(r" ?(?:[-+*/^÷]|\\times|\\cdot|\\div|x ) ?")
# These are not gold answers: missing values, a spreadsheet's errors, and numbers with a trailing minus.
_NOT_GOLD = re.compile(r"n/?a|nan|none|null|#\S+|[\d.,]+-", re.I)


class _Answer(NamedTuple):
    text: str | None  # None where a marker gives no single answer.
    start: int
    end: int


def _bare(text: str) -> str:
    text = text.strip().rstrip(".").strip("* ")
    while (math := _MATH.fullmatch(text)) is not None:
        text = math[math.lastindex or 0].strip()
    return text


def is_words(text: str) -> bool:
    """Whether a text has words in it, apart from LaTeX commands and function names such as `sqrt`."""
    return _WORD.search(_LATEX_NAME.sub("", text)) is not None


def comparable(text: str) -> str:
    """Remove white space and LaTeX text commands, so that two answers can be compared as strings."""
    return "".join(without_text_commands(text).split())


def _same(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return False
    a, b = plain_number(first), plain_number(second)
    return a.matches(b) if a and b else comparable(first) == comparable(second)


def _boxes(text: str) -> Iterator[_Answer]:
    position = 0
    while (box := _BOX.search(text, position)) is not None:
        position, content = box.end(), box[2]
        if box[1]:
            depth = 1
            for brace in _BRACE.finditer(text, box.end()):
                depth += {"{": 1, "}": -1}.get(brace[0], 0)
                if depth == 0:
                    position, content = brace.end(), text[box.end() : brace.start()]
                    break
            else:
                yield _Answer(None, box.start(), len(text))
                return
        if inner := _bare(content):  # An empty box only echoes the instructions.
            yield _Answer(inner, box.start(), position)


def _stated(text: str, start: int) -> _Answer | None:
    """Return the answer in the sentence from `start`: all of it if it is maths, else its first number.

    If that number begins a calculation, as in "2 + 3 = 5 apples", the answer is the result.
    """
    rest = text[start : start + MAX_ANSWER_CHARACTERS]
    if math := _MATH.match(rest):
        return _Answer(_bare(math[0]), start, start + math.end())
    sentence = _SENTENCE_END.split(rest, 1)[0]
    if _BOX.search(sentence) or not _bare(sentence):
        return None
    if not is_words(sentence):
        result = sentence.rpartition("=")[2]
        return _Answer(_bare(result if plain_number(result) else sentence), start, start + len(sentence))
    number = NUMBER.search(sentence)
    while number and (equals := _RESULT.match(sentence, number.end())):
        number = NUMBER.match(sentence, equals.end())
    if number is None:
        return None
    is_part = _OPERATOR.match(sentence, number.end()) or GOES_ON.match(sentence, number.end())
    return _Answer(None if is_part else number[0], start + number.start(), start + number.end())


def _opens_working(text: str, phrase: re.Match[str]) -> bool:
    """Whether the phrase is an "Answer:" that is followed by reasoning rather than by a result.

    Base models often write this label before their reasoning.
    """
    is_label = phrase[0].lower().startswith("answer:") and not _is_final(text, phrase.start())
    return is_label and _PROSE.match(text, phrase.end()) is not None


def _is_final(text: str, start: int) -> bool:
    return _FINAL.search(text, max(0, start - 25), start) is not None


def _marked(text: str) -> list[_Answer]:
    """Return the marked answers in order: boxes, `####` lines and phrases such as "the answer is".

    Such a phrase often only leads up to a box. So before the last box or `####`, it counts only if the rest
    of its sentence is a plain number.
    """
    answers = list(_boxes(text))
    for hashes in _HASHES.finditer(text):
        if not _PROSE.match(text, hashes.end()) and (answer := _stated(text, hashes.end())):
            answers.append(answer)
    last_end = max((answer.end for answer in answers), default=0)
    for phrase in _PHRASE.finditer(text):
        answer = None if _opens_working(text, phrase) else _stated(text, phrase.end())
        is_whole = answer and plain_number(_SENTENCE_END.split(text[phrase.end() : answer.end + _NEAR], 1)[0])
        if answer and (answer.start >= last_end or is_whole):
            answers.append(answer)
    return sorted(answers, key=lambda answer: answer.start)


def _unmarked(text: str) -> _Answer | None:
    """Return the last number or piece of maths.

    A number in a question or in a larger expression gives an answer with no text.
    """
    offset = max(0, len(text) - 2 * MAX_ANSWER_CHARACTERS)
    numbers, maths = list(NUMBER.finditer(text, offset)), list(_MATH.finditer(text, offset))
    if "\n" not in text.strip() and not is_words(text) and not offset:
        return _stated(text, len(text) - len(text.lstrip()))
    if maths and numbers and not NUMBER.search(maths[-1][0]) and maths[-1].start() <= numbers[-1].end() + 1:
        maths = []  # That piece of maths is only the number's unit.
    if maths and (not numbers or maths[-1].end() >= numbers[-1].end()):
        content = _bare(maths[-1][0])
        return _Answer(_bare(content.rpartition("=")[2]), *maths[-1].span())
    if "\\" in text[-_NEAR:] and (latex := _BARE_LATEX.search(text, max(0, len(text) - _NEAR))):
        return _Answer(_bare(latex[0]), *latex.span())
    if len(numbers) > 1 and text[numbers[-2].end() : numbers[-1].start()].endswith(", not "):
        numbers.pop()
    if not numbers:
        return None
    start, end = numbers[-1].span()
    before, after = text[max(0, start - _NEAR) : start], text[end : end + _NEAR]
    is_part = re.search(rf"(?:[\d)]{_OPERATOR.pattern}|\\sqrt\W*|\}}\{{)$", before) or GOES_ON.match(after)
    is_question = re.match(r"[^.\n]*\?", after)
    return _Answer(None if is_part or is_question else numbers[-1][0], start, end)


def _in_words(text: str) -> _Answer | None:
    """Return a marked answer that has no digits, such as a name."""
    markers = [*_HASHES.finditer(text), *_PHRASE.finditer(text)]
    if len(markers) != 1:
        return None
    start = markers[0].end()
    sentence = _SENTENCE_END.split(text[start : start + _NEAR], 1)[0]
    words = _short_words(sentence)
    return _Answer(words, start, start + len(sentence)) if words else None


def _rivals(before: str, after: str) -> Iterator[str]:
    """Yield the nearest number on each side of an answer, if it is listed with it or offered instead."""
    for number in list(NUMBER.finditer(before))[-1:]:
        lead, between = before[: number.start()], before[number.end() :]
        ends_clause = between == ", " and re.match(r" [a-z]", after) and not lead.endswith(", ")
        is_listed = _LISTED.fullmatch(between) and not lead.rstrip().endswith("=") and not ends_clause
        is_line = between[:1] == "\n" and all(
            _BULLET.fullmatch(s) for s in (between.strip("\n"), lead.rpartition("\n")[2])
        )
        if is_listed or is_line or _ALTERNATIVE.fullmatch(between):
            yield number[0]
    if following := NUMBER.search(after):
        between = after[: following.start()]
        if _LISTED.fullmatch(between) or _ALTERNATIVE.fullmatch(between):
            yield following[0]


def _is_doubted(text: str, answer: _Answer) -> bool:
    """Whether the answer is denied, or is offered beside a different number."""
    before, after = text[max(0, answer.start - _NEAR) : answer.start], text[answer.end : answer.end + _NEAR]
    return bool(_DENIAL.search(before) or _DENIAL_AFTER.match(after)) or not all(
        _same(rival, answer.text) for rival in _rivals(before, after)
    )


def _agreed(text: str, answers: list[_Answer]) -> str | None:
    """Return the last answer, if it is not doubted and the earlier ones are the same or were corrected."""
    last = answers[-1]
    for earlier, later in zip(answers[-2::-1], answers[::-1], strict=False):
        between = text[earlier.end : later.start]
        if _CORRECTION.search(between) or (_FINAL.search(between) and not _is_final(text, earlier.start)):
            break
        if not _same(earlier.text, last.text):
            return None
    return None if _is_doubted(text, last) else last.text


def _answer(text: str, answers: list[_Answer], finished: bool) -> str | None:
    """Return the text's final answer, allowing for a late correction. `answers` are its marked answers."""
    if answers:
        rest = text[answers[-1].end :]
        replacement = _REPLACEMENT.search(rest)
        if change := _RETRACTION.search(rest) or (
            replacement and NUMBER.search(rest, replacement.end()) and replacement
        ):
            text = rest[change.end() :]
            answers = _marked(text)
    if not answers and (found := _in_words(text) or (_unmarked(text) if finished else None)):
        answers = [found]
    return _agreed(text, answers) if answers else None


# How models begin and end their thinking: plain tags, gpt-oss's channels, Gemma 4's, and Magistral's.
_THINKING_MARKS = {
    "thinking>": "think>",
    "<|channel|>analysis<|message|>": "<think>",
    "<|channel|>final<|message|>": "</think>",
    "<|channel>thought": "<think>",
    "<channel|>": "</think>",
    "[THINK]": "<think>",
    "[/THINK]": "</think>",
}


def visible_part(completion: str, opens_think: bool = False) -> str:
    """Return the text after the thinking. `opens_think` says that the prompt ended inside a `<think>`."""
    for mark, tag in _THINKING_MARKS.items():
        completion = completion.replace(mark, tag)
    _, closed, visible = completion.rpartition("</think>")
    return "" if opens_think and not closed else visible.partition("<think>")[0]


def tagged_answers(text: str) -> list[str]:
    """Return the content of each `<answer>...</answer>` in a text, in order."""
    return _TAG.findall(text)


def final_answer(completion: str, finished: bool = True, opens_think: bool = False) -> str | None:
    """Return a completion's final answer, or None if it gives none, hedges, or contradicts itself.

    If the token limit cut the completion off (`finished` is False), only a marked answer counts.
    """
    text = normalise(visible_part(completion, opens_think))
    tags = [
        _Answer(_answer(tag[1], _marked(tag[1]), True) or _short_words(tag[1]), *tag.span())
        for tag in _TAG.finditer(text)
    ]
    answer = _answer(text, tags or _marked(text), finished)
    return answer if answer and len(answer) <= MAX_ANSWER_CHARACTERS else None


def _short_words(text: str) -> str | None:
    return _bare(text) if len(text.split()) <= 3 and not re.search(r"\d", text) else None


def reference_answer(gold: str | None) -> str | None:
    """Return the final answer in `gold`, which is a bare answer or a worked solution. None if it has none."""
    if gold is None or (gold.isascii() and gold.isdigit()):
        return gold
    if "####" in gold:
        answer: str | None = _bare(normalise(gold.rpartition("####")[2]).strip().partition("\n")[0])
        boxes = list(_boxes(answer or ""))
    else:
        text = normalise(gold)
        boxes, answer = list(_boxes(text)), _bare(text)
        if not boxes and _BOX.search(text):
            return None
        if not boxes and not plain_number(answer) and is_words(_TEXT_GROUP.sub("", answer)):
            answer = final_answer(text, finished=False)
    if boxes:
        answer = boxes[-1].text
    if not answer or _NOT_GOLD.fullmatch(answer) or len(answer) > MAX_ANSWER_CHARACTERS:
        return None
    braces = _BRACE.findall(answer)
    return answer if braces.count("{") == braces.count("}") and re.search(r"[^\W_]", answer) else None
