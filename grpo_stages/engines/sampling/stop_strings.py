"""Stop strings for an engine that has no tokenizer, and so cannot see them itself."""

from collections.abc import Callable, Sequence

from ...core.seeds import derive_seed
from ..protocols import Completion, Decoding, Request

PIECE_TOKENS = 32  # A rollout wastes fewer than this many tokens. What it has so far is in the prefix cache.
Generate = Callable[[Sequence[Request], Decoding], list[Completion]]


def sample_in_pieces(generate: Generate, requests: Sequence[Request], decoding: Decoding) -> list[Completion]:
    """Sample a few tokens at a time, and cut each rollout after the token that ends it."""
    ids: list[list[int]] = [[] for _ in requests]
    logprobs: list[list[float]] = [[] for _ in requests]
    limits = [request.max_new_tokens or decoding.max_new_tokens for request in requests]
    going = list(range(len(requests)))
    while going:
        pieces = [
            Request(
                [*requests[at].prompt_ids, *ids[at]],
                derive_seed(requests[at].seed, len(ids[at])),
                min(PIECE_TOKENS, limits[at] - len(ids[at])),
            )
            for at in going
        ]
        for at, piece in zip(going, generate(pieces, decoding), strict=True):
            for token, logprob in zip(piece.ids, piece.logprobs, strict=True):
                ids[at].append(token)
                logprobs[at].append(logprob)
                if decoding.is_ended(ids[at]):
                    break
        going = [at for at in going if len(ids[at]) < limits[at] and not decoding.is_ended(ids[at])]
    return list(map(decoding.completion, ids, logprobs))
