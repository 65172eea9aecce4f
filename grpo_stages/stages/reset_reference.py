"""Make the round's checkpoint the reference policy. It is a pointer, so nothing is copied."""

from grpo_flow.grpo_stages.stage import NoSettings, Stage, Summary, Work
from grpo_flow.storage.artifact import Artifact


def run(work: Work, settings: NoSettings, *, policy: Artifact) -> Summary:
    summary = {"checkpoint": str(policy.address), "weights_digest": policy.summary["weights_digest"]}
    work.draft.write_table("reference", [summary])
    return summary


RESET_REFERENCE = Stage("reset_reference", run)
