import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_flow.grpo_stages.core.rollouts import Rollouts
from grpo_flow.storage.artifact import Draft
from grpo_flow.storage.schemas import SCHEMAS


def batch_of(groups):
    batch = Rollouts()
    batch.rollout_id = [f"{group}.{index}" for index, group in enumerate(groups)]
    batch.group_id = list(groups)
    batch.completion_ids = [[index] * (index + 1) for index in range(len(groups))]
    return batch


@given(st.text("abc", max_size=10))
def test_groups_hold_every_rollout_once_in_the_order_of_first_appearance(names):
    groups = batch_of(names).groups()
    assert [group.rollout_id for group in groups] == [
        [f"{name}.{index}" for index, each in enumerate(names) if each == name]
        for name in dict.fromkeys(names)
    ]
    assert len(Rollouts.concat(groups)) == len(names)


def test_a_missing_column_is_none_only_where_none_is_allowed():
    batch = batch_of("ab")
    assert batch.reward == [None, None]
    with pytest.raises(AttributeError, match="no column `advantages`"):
        assert batch.advantages
    with pytest.raises(ValueError, match="1 values for 2 rollouts"):
        batch.reward = [1.0]
    batch.reward = [1.0, None]
    assert batch.reward == [1.0, None]
    assert Rollouts.concat([batch, batch_of("c")]).reward == [1.0, None, None]


def test_a_part_is_changed_without_its_whole():
    batch = batch_of("aab")
    part = batch.where([False, True, True])
    part.group_id = ["x", "y"]
    assert (part.rollout_id, batch.group_id) == (["a.1", "b.2"], ["a", "a", "b"])
    assert batch.by_id(["b.2", "a.0"]).completion_ids == [[2, 2, 2], [0]]


def test_the_mask_picks_tokens_and_is_not_stored(tmp_path):
    batch = batch_of("aaa")
    batch.loss_mask = [None, [True, False], [False, True, True]]
    values = [[1.0], [2.0, 3.0], [4.0, 5.0, 6.0]]
    assert (batch.trained(values), batch.trained_lengths) == ([[1.0], [2.0], [5.0, 6.0]], [1, 1, 2])
    assert batch.on_all_tokens(batch.trained(values)) == [[1.0], [2.0, 0.0], [0.0, 5.0, 6.0]]
    batch.write(Draft(tmp_path, "sample"), "rollouts")
    assert pq.read_table(tmp_path / "rollouts.parquet").schema == SCHEMAS["sample"]["rollouts"]
