"""The ids in a sheet, which name a rollout and prove that its text is the one that was labelled."""

from ....storage import PINNED_PROMPTS, Address, Row, RunFolder
from ....storage.catalog import ROLLOUT_TABLES
from ....storage.files import hash_value
from ...stages.pinned import PinnedInputs

_COLUMNS = ["rollout_id", "group_id", "prompt_id", "completion"]


def sheet_id(rollout: Row) -> str:
    """Return a rollout's id with a hash of its text, since another run or attempt has the same ids."""
    return f"{rollout['rollout_id']}#{hash_value([rollout['prompt_id'], rollout['completion']])[:8]}"


class StoredRollouts:
    """Reads a run's committed rollouts, each with its prompt."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._pinned = PinnedInputs(folder)
        self._read: dict[str, dict[str, Row]] = {}

    def at(self, address: str) -> dict[str, Row]:
        """Return a stage's rollouts by id. Those of test prompts have no `prompt`."""
        if address not in self._read:
            artifact = self._folder.find(Address.parse(address)) if Address.is_valid(address) else None
            names = [name for name in ROLLOUT_TABLES if artifact and name in artifact.table_names]
            rows = [row for name in names if artifact for row in artifact.rows(name, _COLUMNS)]
            has_own = artifact and "prompts" in artifact.manifest.inputs
            pinned = self._folder.input_of(artifact, "prompts") if artifact and has_own else None
            table = self._pinned.prompts(pinned or self._folder.require(PINNED_PROMPTS))
            prompts = table.by_id(row["prompt_id"] for row in rows)
            self._read[address] = {row["rollout_id"]: prompts.get(row["prompt_id"], {}) | row for row in rows}
        return self._read[address]

    def find(self, name: str) -> Row | None:
        """Return the rollout with this id from a sheet, or with this plain rollout id, or else None."""
        row = self.at(name.partition(":")[0]).get(name.partition("#")[0])
        return row if row and name in (row["rollout_id"], sheet_id(row)) else None
