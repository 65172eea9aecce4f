"""The Arrow schema of every table in the catalog."""

import pyarrow as pa

from .catalog import STAGES


def arrow_type(name: str) -> pa.DataType:
    """Return the Arrow type for one of the catalog's type names."""
    item = pa.type_for_alias(name.removeprefix("list of "))
    return pa.list_(item) if name.startswith("list of ") else item


def _schema(columns: dict[str, str]) -> pa.Schema:
    return pa.schema({name: arrow_type(kind) for name, kind in columns.items()})


SCHEMAS = {
    name: {table: _schema(columns) for table, columns in stage.tables.items()}
    for name, stage in STAGES.items()
}
