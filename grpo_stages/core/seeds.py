"""Seeds come from position, never from a stream, so no stage depends on what ran before it."""

from ...storage.files import hash_value


def derive_seed(*parts: int | str) -> int:
    return int(hash_value(parts)[:12], 16)  # 48 bits, which every JSON reader keeps exactly.
