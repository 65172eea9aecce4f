"""The Arrow schema of every table, by stage. A released column keeps its name, type and meaning."""

import pyarrow as pa

TEXT, INTEGER, NUMBER, FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
TOKEN_IDS = pa.list_(pa.int32())
LOGPROBS = pa.list_(pa.float32())


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(list(columns.items()))


_PROMPTS = _schema(prompt_id=TEXT, prompt=TEXT, is_chat=FLAG, answer=TEXT, solution=TEXT, columns=TEXT)
_PAIRS = _schema(prompt_id=TEXT, prompt=TEXT, is_chat=FLAG, chosen=TEXT, rejected=TEXT)
_ROLLOUTS = _schema(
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
_JUDGED_ROLLOUTS = pa.unify_schemas([_ROLLOUTS, _schema(correct=FLAG, label=NUMBER, label_error=TEXT)])

ROLLOUT_TABLES = ("rollouts", "heldout", "samples", "completions")

SCHEMAS: dict[str, dict[str, pa.Schema]] = {
    "model": {"sources": _schema(role=TEXT, name=TEXT, revision=TEXT)},
    "prompts": {"train": _PROMPTS, "test": _PROMPTS, "pairs": _PAIRS},
    "sft": {"metrics": _schema(step=INTEGER, loss=NUMBER, grad_norm=NUMBER, learning_rate=NUMBER)},
    "sample": {"rollouts": _ROLLOUTS},
    "score": {
        "scores": _schema(rollout_id=TEXT, reward=NUMBER, correct=FLAG, label=NUMBER),
        "steps": _schema(rollout_id=TEXT, step=INTEGER, end_token=INTEGER, text=TEXT, reward=NUMBER),
        "errors": _schema(rollout_id=TEXT, source=TEXT, error=TEXT),
    },
    "logprobs": {
        "logprobs": _schema(
            rollout_id=TEXT, reference_logprobs=LOGPROBS, old_logprobs=LOGPROBS, values=LOGPROBS
        )
    },
    "advantage": {
        "advantages": _schema(
            rollout_id=TEXT, advantages=pa.list_(NUMBER), kept=FLAG, pair_id=TEXT, returns=pa.list_(NUMBER)
        ),
        "groups": _schema(
            group_id=TEXT, scored=INTEGER, accuracy=NUMBER, has_signal=FLAG, unverified_signal=FLAG, kept=FLAG
        ),
    },
    "update": {
        "metrics": _schema(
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
    "checkpoint": {"checkpoint": _schema(policy=TEXT, weights_digest=TEXT)},
    "step_labels": {
        "labels": _schema(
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
    },
    "reward_data": {
        "examples": _schema(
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
    },
    "reward_train": {
        "metrics": _schema(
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
        "losses": _schema(step=INTEGER, loss=NUMBER, grad_norm=NUMBER),
        "heldout_scores": _schema(rollout_id=TEXT, label=NUMBER, score_before=NUMBER, score_after=NUMBER),
    },
    "reset_reference": {"reference": _schema(checkpoint=TEXT, weights_digest=TEXT)},
    "evaluate": {
        "metrics": _schema(accuracy=NUMBER, prompts=INTEGER, mean_length=NUMBER, truncated=NUMBER),
        "rates": _schema(
            test_set=TEXT, metric=TEXT, k=INTEGER, value=NUMBER, low=NUMBER, high=NUMBER, prompts=INTEGER
        ),
        "rollouts": pa.unify_schemas([_JUDGED_ROLLOUTS, _schema(test_set=TEXT)]),
        "samples": pa.unify_schemas([_JUDGED_ROLLOUTS, _schema(test_set=TEXT, score=NUMBER)]),
    },
}
