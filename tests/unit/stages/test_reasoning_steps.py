"""Splitting a rollout into reasoning steps."""

from hypothesis import given
from hypothesis import strategies as st

from grpo_flow.grpo_stages.engines.models.scratch_model import make_tokenizer
from grpo_flow.grpo_stages.stages.common.reasoning_steps import split_steps

TOKENIZER = make_tokenizer()


def steps_of(text, delimiter="\n", finished=True):
    ids = TOKENIZER(text).input_ids + [0] * finished
    return ids, split_steps(TOKENIZER, ids, text, finished, delimiter)


@given(st.text("ab1é \n", max_size=20), st.sampled_from(["\n", "\n\n", "b "]))
def test_steps_make_up_the_output_and_end_on_its_tokens(text, delimiter):
    ids, steps = steps_of(text, delimiter)
    assert "".join(step.text for step in steps) == text
    assert [step.end for step in steps] == sorted({step.end for step in steps})
    assert steps[-1].end == len(ids) - 1
    assert all(step.text.endswith(delimiter) and step.text.strip() for step in steps[:-1])


def test_blank_lines_and_the_eos_are_no_steps():
    assert [step.text for step in steps_of("\na\n\nb\n")[1]] == ["\na\n", "\nb\n"]
    assert [step.end for step in steps_of("a\nb", finished=False)[1]] == [1, 2]
