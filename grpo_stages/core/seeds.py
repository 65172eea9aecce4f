"""Seeds that are hashes of a position in the run, such as a stage's address or a rollout's id.

No random generator is shared between stages, so no stage depends on what ran before it.
"""

from ...storage.files import hash_value


def derive_seed(*parts: int | str) -> int:
    """Return a seed that depends only on `parts`."""
    return int(hash_value(parts)[:12], 16)  # 48 bits, which every JSON reader keeps exactly.
