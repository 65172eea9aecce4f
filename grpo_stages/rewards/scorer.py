"""Scoring rollouts with the answer checker, the user's functions and the judges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...storage import Address
from ...storage.files import hash_value
from ...storage.labelling import Question
from ...storage.unfinished import UnfinishedWork
from ...storage.verdicts import VerdictStore
from ..config import HumanJudge, LlmJudge, UnitTests
from ..config.sections.rewards import ExactMatchReward, MathAnswerReward
from ..config.toolset import JUDGE_KEY
from ..core.prompts import prompt_columns
from .caller import Call, Reply, Request
from .graders import Graders
from .judges.answers import Answers, FreeAnswers, PaidAnswers
from .judges.questions import KEY_DIGITS, Grader, question_keys
from .outputs import RewardInput, RewardValue, TrainerState, by_group
from .retries import values_from
from .rules import exact_match
from .sandbox.unit_tests import grade_all
from .verifier import Verifier

GoldRule = MathAnswerReward | ExactMatchReward | Verifier


def as_value(flag: bool | None, error: str | None = None) -> RewardValue:
    """Convert a verdict to a reward: 1.0 for True, 0.0 for False, and no number for None."""
    return RewardValue(None if flag is None else float(flag), error)


def environment_values(outputs: Sequence[RewardInput], name: str) -> list[RewardValue] | None:
    """Return a reward that was computed beside the rollouts' environments, or None if it was not."""
    stored = [each.conversation and each.conversation.rewards.get(name) for each in outputs]
    return [RewardValue(*each) for each in stored if each] if stored and all(stored) else None


@dataclass
class Asking:
    """Where the answers of the running stage are stored, and how many it may buy."""

    address: Address
    verdicts: VerdictStore
    work: UnfinishedWork
    limit: int | None  # The config's `labels.limit`.
    group_size: int
    # What people have yet to answer. If there is any, the stage is not committed.
    open_questions: dict[str, Question] = field(default_factory=dict)


class Scorer:
    """Scores for one stage. Without `asking`, as in an audit, no answer is stored or looked up."""

    def __init__(self, graders: Graders, asking: Asking | None = None) -> None:
        self._graders, self._asking = graders, asking
        self._answered: dict[str, RewardValue] = {}  # By question, failures included.
        self._recalled: dict[str, Mapping[str, RewardValue]] = {}

    def recall(self, grader: Grader, values: Mapping[str, RewardValue]) -> None:
        """Take the values that an earlier stage got from a function or a judge, by rollout id."""
        self._recalled[grader.identity] = values

    def _stored(self, grader: Grader, is_paid: bool) -> Answers | None:
        if (asking := self._asking) is None:
            return None
        is_human = isinstance(grader.settings, HumanJudge)
        paid = PaidAnswers(asking.verdicts, asking.address, asking.limit, is_human)
        return paid if is_paid else FreeAnswers(asking.work)

    def _leave_open(self, outputs: Sequence[RewardInput], keys: dict[str, str]) -> list[RewardValue]:
        """Note questions for people. The stage goes on without them, so that all are asked at once."""
        assert self._asking is not None
        for output in outputs:
            self._asking.open_questions[keys[output.rollout_id]] = Question(
                key=keys[output.rollout_id],
                rollout_id=output.rollout_id,
                completion=output.text,
                **prompt_columns(output.prompt)
                | ({"prompt_id": output.prompt_id} if output.prompt_id else {}),
            )
        return [RewardValue(None)] * len(outputs)

    def ask(
        self, grader: Grader, verifier: Verifier, outputs: Sequence[RewardInput], progress: TrainerState
    ) -> list[RewardValue]:
        """Return a function's or a judge's value for each rollout. It is asked only what is not yet known."""
        if (
            beside := environment_values(outputs, getattr(grader.settings, "score_column", JUDGE_KEY))
        ) is not None:
            return beside
        is_paid = verifier.is_judge(grader) or isinstance(grader.settings, LlmJudge)
        # From the look-up to the purchase no other stage may ask, or both could buy the same verdict.
        name = getattr(grader.settings, "path", None) or getattr(grader.settings, "model", grader.identity)
        is_limited = is_paid and self._asking is not None and self._asking.limit is not None
        with self._graders.turn_at("the limit" if is_limited else name), self._graders.turn_at(name):
            return self._ask(grader, verifier, outputs, progress, is_paid)

    def _ask(
        self,
        grader: Grader,
        verifier: Verifier,
        outputs: Sequence[RewardInput],
        progress: TrainerState,
        is_paid: bool,
    ) -> list[RewardValue]:
        settings, identity, asking = grader.settings, grader.identity, self._asking
        by_text = is_paid and verifier.has_budget
        questions = question_keys(outputs, by_text=by_text, ranks=settings.ranks)
        keys = [hash_value([identity, question])[:KEY_DIGITS] for question in questions]
        key_of = {output.rollout_id: key for output, key in zip(outputs, keys, strict=True)}
        stored = self._stored(grader, is_paid)
        known = {key_of[name]: value for name, value in self._recalled.get(identity, {}).items()}
        known |= (stored.find(keys, outputs) if stored else {}) | self._answered
        wanted: Call = []
        covered = set(known)
        for unit in by_group(outputs) if settings.ranks else ([output] for output in outputs):
            if new := {key_of[output.rollout_id] for output in unit} - covered:
                wanted += unit
                covered |= new
        if isinstance(stored, PaidAnswers):
            stored.require_room(len(wanted) + len(asking.open_questions if asking else ()))

        def keep(call: Call, reply: Reply) -> None:
            if stored:
                stored.keep([key_of[output.rollout_id] for output in call], call, reply)

        if isinstance(settings, HumanJudge):
            values = self._leave_open(wanted, key_of)
        elif isinstance(settings, UnitTests):
            values = grade_all(settings, wanted, keep)
        else:
            request = Request(progress, keep, is_paid, asking.group_size if asking and by_text else None)
            values = values_from(self._graders.caller(settings, grader.source), wanted, request)
        known |= {key_of[output.rollout_id]: value for output, value in zip(wanted, values, strict=True)}
        self._answered = known
        return [known[key] for key in keys]

    def by_gold(
        self, rule: GoldRule, verifier: Verifier, outputs: Sequence[RewardInput]
    ) -> list[RewardValue]:
        """Give each rollout 1 if its answer is the reference answer, and otherwise 0.

        `rule` is the reward or the verifier that asks. An unreadable reference answer gives no number.
        """
        if rule.kind == "exact_match":
            return [as_value(exact_match(output, rule.ignore_case)) for output in outputs]
        check = self._graders.checker.check
        with self._graders.turn_at("the answer checker"):
            return [as_value(*check(o.answer, o.reply, o.finished, o.opens_think)) for o in outputs]

    def labels(
        self, verifier: Verifier, outputs: Sequence[RewardInput], progress: TrainerState
    ) -> list[RewardValue]:
        """Return the verifier's label for each rollout: a judge's grade, or 1 or 0 from an answer check."""
        if verifier.grader:
            return self.ask(verifier.grader, verifier, outputs, progress)
        return self.by_gold(verifier, verifier, outputs)
