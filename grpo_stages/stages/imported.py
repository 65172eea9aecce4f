"""Take the labels and preference pairs that were imported since the last round into the run's lineage."""

from ...storage import Artifact
from .stage import NoSettings, Stage, StageContext, Summary


def run(context: StageContext, settings: NoSettings, *, policy: Artifact) -> Summary:
    """Write each label with the file that it came from. `policy` ties the stage to its place in the run."""
    imports = context.labelling.imports(context.address.round)
    rows = [
        label.model_dump() | {"source": each.source, "sha256": each.sha256}
        for each in imports
        for label in each.labels
    ]
    context.draft.write_table("labels", rows)
    return {"files": len(imports), "labels": len(rows)}


IMPORTED = Stage(
    "imported",
    run,
    needs=("labelling",),
    is_due=lambda labelling, address: bool(labelling.imports(address.round)),
)
