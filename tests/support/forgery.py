"""Editing a run, and covering the edit up."""

import pyarrow as pa
import pyarrow.parquet as pq

from grpo_flow.storage.files import hash_file
from grpo_flow.storage.manifest import fingerprint_of, id_of
from grpo_flow.storage.run_folder import RunFolder


def edit(run, file, column, change):
    content = pq.read_table(run / file)
    values = content[column].to_pylist()
    values[0] = change(values[0])
    place = content.column_names.index(column)
    pq.write_table(content.set_column(place, column, pa.array(values, content[column].type)), run / file)


def forge(run):
    """Mend every hash, id, link and checksum, as a careful forger would."""
    new_ids = {}
    for artifact in RunFolder(run).artifacts():
        content = artifact.manifest
        for name, file in content.files.items():
            file.sha256 = hash_file(artifact.path / name)
        for link in content.inputs.values():
            link.id = new_ids[link.address]
        content.fingerprint = fingerprint_of(
            content.stage_version, content.inputs, content.settings, content.locations, content.seed
        )
        new_ids[content.address] = content.id = id_of(content.fingerprint, content.files)
        content.write(artifact.path / "manifest.json")
