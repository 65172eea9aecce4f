"""English."""

from .words import Measures, Words

_ONES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_TEENS = [
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
SCALES = {"dozen": 12, "hundred": 100, "thousand": 1000}
SCALES |= {"million": 10**6, "billion": 10**9, "trillion": 10**12}
NUMERALS = {word: value for value, word in enumerate([*_ONES, *_TEENS])}
NUMERALS |= {word: 10 * value for value, word in enumerate(_TENS, 2)} | SCALES
DENOMINATORS = {"half": 2, "halves": 2, "third": 3, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7}
DENOMINATORS |= {"eighth": 8, "ninth": 9, "tenth": 10}

_SMALL = rf"(?:(?:{'|'.join(_TENS)})(?:[- ](?:{'|'.join(_ONES[1:])}))?|{'|'.join([*_TEENS, *_ONES])})\b"
_GROUP = rf"{_SMALL}(?: hundred(?: (?:and )?{_SMALL})?)?"
NUMERAL = (
    rf"\b{_GROUP}(?: (?:thousand|million|billion)\b(?:,? (?:and )?{_GROUP})?)*"
    rf"(?:[- ](?:{'|'.join(DENOMINATORS)})s?\b)?"
)
# A text needs one of these words to have a sign or a time. Looking them up is much quicker than the patterns.
HINTS = {"negative", "minus", "min", "mins", "minute", "minutes", "m", "am", "pm"}
HINTS |= {"morning", "afternoon", "evening"}
MARK_HINTS = ("answer", "option is", "choice is")  # Every mark has one of these.
MEASURES: Measures = {
    **{"sec(?:ond)?s?": ("time", 1), "min(?:ute)?s?": ("time", 60), "h(?:ou)?rs?|h": ("time", 3600)},
    **{
        "days?": ("time", 86400),
        "weeks?": ("time", 604800),
        "months?": ("years", 1),
        "years?": ("years", 12),
    },
    **{"mm|millimet(?:er|re)s?": ("length", 0.001), "cm|centimet(?:er|re)s?": ("length", 0.01)},
    **{"m|met(?:er|re)s?": ("length", 1), "km|kilomet(?:er|re)s?": ("length", 1000)},
    **{"inch(?:es)?": ("length", 0.0254), "f(?:ee|oo)?t": ("length", 0.3048), "yards?": ("length", 0.9144)},
    **{"miles?": ("length", 1609.344), "g|grams?": ("mass", 1), "kg|kilograms?": ("mass", 1000)},
    **{"oz|ounces?": ("pounds", 1), "lbs?|pounds?": ("pounds", 16), "cents?": ("dollars", 1)},
    **{
        "dollars?": ("dollars", 100),
        "ml|millilit(?:er|re)s?": ("volume", 1),
        "l|lit(?:er|re)s?": ("volume", 1000),
    },
    **{"cups?": ("cups", 1), "pints?": ("cups", 2), "quarts?": ("cups", 4), "gallons?": ("cups", 16)},
}

WORDS = Words(
    mark=r"\banswer(?: is\b:?| ?[:=]| (?:would|must|should) be\b)|\bfinal answer(?=\n)"
    r"|\b(?:correct|right) (?:option|choice) is\b:?",
    label="answer:",
    final=r"\bfinal",
    conclusion=r"\b(?:so|then|therefore|thus|hence|answer)\b",
    sentence_ending="",
    before_number=r"\b(?:about|approximately|roughly) ",
    option=r"\b(?:option|choice) ",
    reason=r" (?:because|since|as)\b",
    new_clause=r"\b(?:is|are|was|were|be|has|have|had|and|so)\b",
    aside=r"(?<!\bresult )(?<!\bresults )(?<!\bresulting )(?<!\bleft )(?<!\bup )"
    r"\b(?:after|in|for|over|per|within|during|across|among|from|with|on|at|every|by the end of)"
    r"(?: (?:the|all|these|those|his|her|their|first|next|last|just|only|day|week|month|year))* ",
    aside_after="",
    definite=r"\b(?:the|all|these|those|his|her|their) ",
    either=r"\bor\b",
    ratio="",
    remainder=r"(?:with (?:a )?)?remainder(?: of)?|r(?= ?\d)",
    retraction=r"\b(?:(?:that|this|it|which|answer)(?:'s| is| was| seems| looks) (?:wrong|incorrect|a mistake"
    r"|an error|not (?:right|correct))|(?:I made an?|my) (?:mistake|error)|oops|scratch that)\b"
    r"|(?:^|[.!?]\s+|wait,? )no\b[,.!]",
    replacement=r"\b(?:actually|correct(?:ed|ion|ing)|I (?:missed|forgot|meant?)|mis(?:count|calcul|read)\w*"
    r"|sorry|it should (?:be|have)|(?:right|correct) (?:result|answer|total|value)|wait,? it(?:'s| is))\b",
    correction=r"\b(?:wait|wrong|mistake|incorrect|error|missed|forgot|instead|should (?:be|have)|again"
    r"|double[- ](?:count|check)|re-?(?:check|calcul|comput|count|do)|revis|but (?:I|that))",
    denial_before=r"(?:\bnot|n't|\bnever|\bcannot|\bthan|\banything but)(?: (?:be|equal|to|exactly))*"
    r"|(?:(?:\bnot|n't) (?:think|believe)|\bI doubt|\b(?:false|not true) that)[^.,;\n]*"
    r"|answer is at (?:least|most)",
    denial_after=r"is(?: not|n't) (?:the|right|correct)|or (?:more|less|fewer)\b|or \(?(?-i:[A-H])\b(?! ?=)",
    rather="",
    alternative=r"\D{0,30}\b(?:(?:or|maybe|perhaps|possibly|alternatively|unless|otherwise)\b\D{0,20}"
    r"|(?:could|might|may)(?: also)? be[ $*]*)",
    conjunction=r"\b(?:and|or)\b",
    through="to",
    minus=r"\bnegative |(?:(?<=\bis )|(?<=was )|(?<=\bbe )|(?<=equals )|(?<=\bof ))(?:minus|-) ",
    plus_or_minus=r"\bplus or minus ",
    root="",
    percent=r"percent\b",
    operator=r"(?:plus|minus|times|(?:divided|multiplied) by) (?=\d|$)",
    goes_on=r" +(?:pi|sqrt|squared|cubed|factorial|and a (?:half|third|quarter)"
    r"|halves|thirds|fourths|fifths|tenths)\b",
    weak_numeral="one",
    idiom=r"(?:(?<=\bno )|(?<=each )|(?<=the )|(?<=this )|(?<=that )|(?<=which )|(?<=by ))one"
    r"|one (?:of|another|by)\b|[a-z]+[- ](?:quarters?|point)\b|(?<=point )[a-z]|(?-i:[A-Z][a-z]+ [A-Z])",
    result_lead=r"\b(?:is|are|was|were|be|equals|makes|has|have|gets?|not|maybe"
    r"|left with|total of|comes to) ",
    fraction="",
    mixed_fraction="",
    counter="",
    hours=r"(?:hours?|hrs?|h)(?:,? and)?",
    minutes=r"(?:minutes?|mins?)\b",
    o_clock="",
    half_past="",
    morning=r"a\.?m\b\.?|in the morning",
    afternoon=r"p\.?m\b\.?|in the (?:afternoon|evening)",
)
