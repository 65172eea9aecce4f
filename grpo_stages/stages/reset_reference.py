"""Make the round's checkpoint the reference policy. It is a pointer, so nothing is copied."""

from ...storage import Artifact
from .stage import NoSettings, Stage, StageContext, Summary


def run(context: StageContext, settings: NoSettings, *, policy: Artifact) -> Summary:
    """Write the checkpoint's address and the digest of its weights."""
    summary = {"checkpoint": str(policy.address), "weights_digest": policy.summary["weights_digest"]}
    context.draft.write_table("reference", [summary])
    return summary


RESET_REFERENCE = Stage("reset_reference", run)
