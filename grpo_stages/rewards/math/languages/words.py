"""What a language's table must say."""

from typing import NamedTuple


class Words(NamedTuple):
    """A language's words for each purpose, as alternatives of a regular expression that ignores case.

    They are matched after `spelling.normalise`, so punctuation and digits are in their ASCII forms.
    """

    # Giving an answer.
    mark: str  # The answer follows it.
    label: str  # A mark that may also open the working.
    final: str
    conclusion: str
    sentence_ending: str  # It follows an answer, and adds nothing to it.
    before_number: str  # It comes before a number, and does not change it.
    option: str  # It comes before a choice's letter.
    reason: str
    new_clause: str
    aside: str  # The number after it is a circumstance, and not the result.
    aside_after: str  # The number before it is a circumstance.
    definite: str  # The number after it was given in the question.
    # Doubting an answer.
    retraction: str  # It takes an answer back, even if no other follows.
    replacement: str  # It replaces an answer with the number that follows.
    correction: str  # It lets a later marked answer differ from an earlier one.
    denial_before: str
    denial_after: str
    rather: str  # It follows a wrong number, and leads to the right one.
    alternative: str  # All the text between two numbers that are offered as guesses.
    either: str
    conjunction: str  # It joins the parts of one answer.
    through: str  # It joins the ends of a range.
    # Writing a number.
    minus: str
    plus_or_minus: str
    root: str
    percent: str
    operator: str
    ratio: str
    remainder: str
    goes_on: str  # It makes the number before it only the start of a value.
    weak_numeral: str  # It is more often no number.
    idiom: str  # It begins like a numeral, but is none.
    result_lead: str  # A numeral after it is probably a result.
    fraction: str  # It comes between the denominator and the numerator, in that order.
    mixed_fraction: str  # It comes between the whole number and such a fraction.
    # Units.
    counter: str  # A unit that is written with no space before it.
    hours: str
    minutes: str
    o_clock: str
    half_past: str
    morning: str
    afternoon: str


# The units that can be converted: a pattern for each, with what it measures and its size.
Measures = dict[str, tuple[str, float]]
