from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo_flow.grpo_stages.engines.prefix_tree import tree_attention
from grpo_flow.grpo_stages.engines.prefix_tree.micro_batches import split_by_padded_size
from grpo_flow.grpo_stages.engines.prefix_tree.packing import pack_trees
from grpo_flow.grpo_stages.engines.prefix_tree.tree_attention import BlockAttention

CPU = torch.device("cpu")

batches = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=12)


@given(batches, st.integers(1, 40), st.integers(1, 9))
def test_every_token_sees_exactly_its_own_prefix(sequences, budget, block):
    trees = list(pack_trees(sequences, budget))
    assert sorted(index for tree in trees for index in tree.paths) == list(range(len(sequences)))
    for tree in trees:
        assert len(tree.tokens) <= budget or len(tree.paths) == 1
        # With equal scores and one-hot values, attention returns the set of nodes that each one sees.
        zeros, one_hot = torch.zeros(1, len(tree.tokens), 40), torch.eye(len(tree.tokens), 40)[None]
        with patch.object(tree_attention, "MIN_BLOCK", block):
            visible = BlockAttention(tree, CPU)(zeros, zeros, one_hot, 1.0)[:, 0]
        for index, path in tree.paths.items():
            assert [tree.tokens[node] for node in path] == sequences[index]
            for depth, node in enumerate(path):
                assert tree.positions[node] == depth
                assert visible[node].nonzero()[:, 0].tolist() == path[: depth + 1]


@given(batches)
def test_each_distinct_prefix_is_one_node(sequences):
    (tree,) = pack_trees(sequences, 1000)
    prefixes = {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}
    assert len(tree.tokens) == len(prefixes)


@given(st.lists(st.integers(1, 20), max_size=20), st.integers(1, 60))
def test_padded_parts_keep_to_the_budget(sizes, budget):
    parts = split_by_padded_size(sizes, budget)
    assert sorted(index for part in parts for index in part) == list(range(len(sizes)))
    assert all(len(part) == 1 or len(part) * max(sizes[index] for index in part) <= budget for part in parts)


def test_attention_on_64_outputs_of_1024_tokens_costs_about_their_paths():
    (tree,) = pack_trees([[0] * 100 + [output + 1] * 1024 for output in range(64)], 10**6)
    cost = sum(mask.numel() for mask in BlockAttention(tree, CPU).masks)
    assert cost < 2 * sum(position + 1 for position in tree.positions) < len(tree.tokens) ** 2 / 50
