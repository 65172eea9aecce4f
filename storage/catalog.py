"""The catalog of stages: their order, their tables, and what each one's artifact stands for.

A released column keeps its name, type and meaning. Types are named as text, so that this file needs no Arrow.
"""

from typing import NamedTuple

TEXT, INTEGER, NUMBER, FLAG = "string", "int64", "float64", "bool"
TOKEN_IDS, LOGPROBS, NUMBERS = "list of int32", "list of float32", "list of float64"
_columns = dict[str, str]


class StoredStage(NamedTuple):
    """What a reader of a run folder may know about one stage."""

    tables: dict[str, dict[str, str]]  # The name of each table -> its columns and their types.
    holds_policy: bool = False  # It has a policy's weights, or their hub id, and nothing can rebuild them.
    is_update: bool = False  # It ends a step. Its policy is rebuilt by re-applying the update.
    is_checkpoint: bool = False  # It has the weights of its input `policy`, which can be rebuilt.
    points_to_policy: bool = False  # It stands for its input `policy`.
    trains_reward_model: bool = False
    is_evaluation: bool = False  # It measures held-out accuracy, in round 0 too.
    pins_inputs: bool = False  # It copies the user's models or data into the run, and computes nothing.
    has_own_tables: bool = False  # The user's functions name its tables and their columns.

    @property
    def makes_policy(self) -> bool:
        """Whether its artifact stands for new policy weights, which no earlier artifact has."""
        return self.holds_policy or self.is_update


_SOURCES = _columns(role=TEXT, name=TEXT, revision=TEXT)
_SCORES = _columns(rollout_id=TEXT, reward=NUMBER, correct=FLAG, label=NUMBER)
_ERRORS = _columns(rollout_id=TEXT, source=TEXT, error=TEXT)
_LOGGED = _columns(rollout_id=TEXT, source=TEXT, name=TEXT, number=NUMBER, text=TEXT)
_PROMPTS = _columns(prompt_id=TEXT, prompt=TEXT, is_chat=FLAG, answer=TEXT, solution=TEXT, columns=TEXT)
_PAIRS = _columns(prompt_id=TEXT, prompt=TEXT, is_chat=FLAG, chosen=TEXT, rejected=TEXT)
_ROLLOUTS = _columns(
    rollout_id=TEXT,
    group_id=TEXT,
    prompt_id=TEXT,
    prompt_ids=TOKEN_IDS,
    completion_ids=TOKEN_IDS,
    completion=TEXT,
    finish_reason=TEXT,
    sampler_logprobs=LOGPROBS,
    policy_digest=TEXT,
    opens_think=FLAG,
)
_JUDGED_ROLLOUTS = _ROLLOUTS | _columns(correct=FLAG, label=NUMBER, label_error=TEXT)
_LABELS = _columns(rollout_id=TEXT, group_id=TEXT, prompt_id=TEXT, label=NUMBER)
_LABELLED_TEXTS = _LABELS | _columns(prompt=TEXT, is_chat=FLAG, completion=TEXT)

# A table of rollouts also has these columns if they are conversations. The JSON ones are text.
CONVERSATION_COLUMNS = _columns(
    loss_mask="list of bool",
    messages=TEXT,
    reply=TEXT,
    tool_calls=TEXT,
    observation=TEXT,
    environment_rewards=TEXT,
)
ROLLOUT_TABLES = ("rollouts", "heldout", "samples", "completions")

# The stages are listed in the order in which they run within a step or a round.
STAGES = {
    "model": StoredStage({"sources": _SOURCES}, holds_policy=True, pins_inputs=True),
    "scoring_models": StoredStage({"sources": _SOURCES}, pins_inputs=True),
    "prompts": StoredStage(
        {"train": _PROMPTS, "test": _PROMPTS, "pairs": _PAIRS, "unseen": _columns(prompt_id=TEXT)},
        pins_inputs=True,
    ),
    "sft": StoredStage(
        {"metrics": _columns(step=INTEGER, loss=NUMBER, grad_norm=NUMBER, learning_rate=NUMBER)},
        holds_policy=True,
    ),
    "imported": StoredStage(
        {"labels": _LABELLED_TEXTS | _columns(source=TEXT, sha256=TEXT, place=TEXT)},
    ),
    "sample": StoredStage({"rollouts": _ROLLOUTS, "scores": _SCORES, "errors": _ERRORS, "logged": _LOGGED}),
    "score": StoredStage(
        {
            "scores": _SCORES,
            "steps": _columns(rollout_id=TEXT, step=INTEGER, end_token=INTEGER, text=TEXT, reward=NUMBER),
            "errors": _ERRORS,
            "logged": _LOGGED,
        }
    ),
    "logprobs": StoredStage(
        {
            "logprobs": _columns(
                rollout_id=TEXT, reference_logprobs=LOGPROBS, old_logprobs=LOGPROBS, values=LOGPROBS
            )
        }
    ),
    "drift": StoredStage({"drift": _columns(rollout_id=TEXT, kl=NUMBER)}),
    "advantage": StoredStage(
        {
            "advantages": _columns(
                rollout_id=TEXT, advantages=NUMBERS, kept=FLAG, pair_id=TEXT, returns=NUMBERS
            ),
            "groups": _columns(
                group_id=TEXT,
                scored=INTEGER,
                accuracy=NUMBER,
                has_signal=FLAG,
                unverified_signal=FLAG,
                kept=FLAG,
            ),
        }
    ),
    "curriculum": StoredStage({"streaks": _columns(prompt_id=TEXT, groups=INTEGER, reward=NUMBER)}),
    "update": StoredStage(
        {
            "metrics": _columns(
                update=INTEGER,
                loss=NUMBER,
                kl=NUMBER,
                clip_fraction=NUMBER,
                grad_norm=NUMBER,
                learning_rate=NUMBER,
                skipped=FLAG,
                logprob_gap=NUMBER,
                logprob_gap_max=NUMBER,
                weights_digest=TEXT,
                value_loss=NUMBER,
                critic_digest=TEXT,
            )
        },
        is_update=True,
    ),
    "checkpoint": StoredStage({"checkpoint": _columns(policy=TEXT, weights_digest=TEXT)}, is_checkpoint=True),
    "label": StoredStage(
        {
            "labels": _LABELS
            | _columns(completion=TEXT, correct=FLAG, label_error=TEXT, is_random=FLAG, question=TEXT),
            "rollouts": _ROLLOUTS,
        }
    ),
    "step_labels": StoredStage(
        {
            "labels": _columns(
                rollout_id=TEXT,
                prompt_id=TEXT,
                step=INTEGER,
                end_token=INTEGER,
                prefix=TEXT,
                hard_label=FLAG,
                soft_label=NUMBER,
                heldout=FLAG,
            ),
            "completions": _JUDGED_ROLLOUTS,
            "rollouts": _JUDGED_ROLLOUTS,
            "heldout": _JUDGED_ROLLOUTS,
        }
    ),
    "reward_data": StoredStage(
        {
            "examples": _columns(
                example_id=TEXT,
                prompt_id=TEXT,
                source_round=INTEGER,
                replayed=FLAG,
                prompt=TEXT,
                is_chat=FLAG,
                rollout_id=TEXT,
                completion=TEXT,
                correct=FLAG,
                target=NUMBER,
                rejected_rollout_id=TEXT,
                rejected_completion=TEXT,
            ),
            "rollouts": _JUDGED_ROLLOUTS,
            "heldout": _JUDGED_ROLLOUTS,
            "heldout_labels": _LABELLED_TEXTS,
        }
    ),
    "reward_train": StoredStage(
        {
            "metrics": _columns(
                trained=FLAG,
                examples=INTEGER,
                replayed=INTEGER,
                dropped_identical=INTEGER,
                heldout_rollouts=INTEGER,
                heldout_pairs=INTEGER,
                accuracy_before=NUMBER,
                accuracy_after=NUMBER,
                auc_before=NUMBER,
                auc_after=NUMBER,
            ),
            "losses": _columns(step=INTEGER, loss=NUMBER, grad_norm=NUMBER),
            "heldout_scores": _columns(
                rollout_id=TEXT, label=NUMBER, score_before=NUMBER, score_after=NUMBER
            ),
        },
        trains_reward_model=True,
    ),
    "reset_reference": StoredStage(
        {"reference": _columns(checkpoint=TEXT, weights_digest=TEXT)}, points_to_policy=True
    ),
    "evaluate": StoredStage(
        {
            "metrics": _columns(accuracy=NUMBER, prompts=INTEGER, mean_length=NUMBER, truncated=NUMBER),
            "rates": _columns(
                test_set=TEXT, metric=TEXT, k=INTEGER, value=NUMBER, low=NUMBER, high=NUMBER, prompts=INTEGER
            ),
            "rollouts": _JUDGED_ROLLOUTS | _columns(test_set=TEXT),
            "samples": _JUDGED_ROLLOUTS | _columns(test_set=TEXT, score=NUMBER),
            "scores": _SCORES,
            "errors": _ERRORS,
        },
        is_evaluation=True,
    ),
    "after_round": StoredStage({}, has_own_tables=True),
}
