"""The second task of `label_budget.py`: go on with a story so that it names a place, and no person."""

from functools import cache
from itertools import product

from grpo_flow.configs.example_judges import is_varied

TAGGER = "dslim/bert-base-NER"
MIN_CONFIDENCE = 0.9
WHEN = [
    *("Last summer", "On Monday", "After the storm", "Two years ago", "Early one morning"),
    *("In the end", "That winter", "Before the war", "Last week", "Once again"),
]
WHO = [
    *("we", "my sister", "the team", "a young teacher", "the company", "our neighbours", "the band"),
    *("two students", "the old captain", "my parents", "a small crowd", "the police", "the doctor"),
    *("a group of farmers", "the ship", "her uncle", "the army", "a reporter", "the family", "the pilot"),
]


def prompts():
    return [f"{when}, {who}" for when, who in product(WHEN, WHO)]


@cache
def tagger():
    import transformers

    from grpo_flow.grpo_stages.engines.cpu.matmul import use_onednn

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    pipeline = transformers.pipeline("token-classification", TAGGER, device="cpu")
    use_onednn(pipeline.model)  # This is twice as fast on AMD's processors.
    return pipeline


def names_a_place(prompts, completions, **_):
    verdicts = [False] * len(completions)
    varied = [index for index, completion in enumerate(completions) if is_varied(completion)]
    texts = [prompts[index] + completions[index] for index in varied]
    for index, tags in zip(varied, tagger()(texts, batch_size=32) if texts else [], strict=True):
        kinds = {tag["entity"][2:] for tag in tags if tag["score"] > MIN_CONFIDENCE}
        verdicts[index] = "LOC" in kinds and "PER" not in kinds
    return verdicts
