import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from grpo_flow.grpo_stages.config.loading import bundled_names, load_config
from grpo_flow.storage import UserError

MINIMAL = "model: {name: some/model}\ndata: {train: train.jsonl}\n"


@pytest.mark.parametrize("name", ["tiny", "quickstart", "gsm8k", "deepseekmath"])
def test_every_bundled_config_loads(name):
    assert name in bundled_names()
    assert load_config(name).reward_model.replay_fraction == 0.1


def test_deepseekmath_has_the_papers_settings():
    config = load_config("deepseekmath")
    assert [reward.kind for reward in config.rewards] == ["reward_model"]
    assert (config.sampling.group_size, config.sampling.max_new_tokens) == (64, 1024)
    assert config.prompts_per_step * config.sampling.group_size == 1024
    assert (config.algorithm.kl_coef, config.algorithm.updates_per_batch) == (0.04, 1)
    assert (config.optimizer.learning_rate, config.reward_model.learning_rate) == (1e-6, 2e-5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_minimal_config_has_defaults_and_paths_relative_to_itself(tmp_path, encoding):
    (tmp_path / "job.yaml").write_text(
        f"# café\n{MINIMAL}optimizer: {{learning_rate:\xa01e-5}}", encoding=encoding
    )
    config = load_config(tmp_path / "job.yaml")
    assert (config.data.train.path, config.model.name) == (str(tmp_path / "train.jsonl"), "some/model")
    assert config.optimizer.learning_rate == 1e-5
    assert ([reward.kind for reward in config.rewards], config.reward_model) == (["math_answer"], None)


def test_overrides_are_yaml_replace_sections_and_are_relative_to_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    overrides = [
        "sampling={group_size: 3}",
        "data.train=a.jsonl",
        "data.test=openai/gsm8k",
        "data.test.subset=main",
    ]
    config = load_config("tiny", [*overrides, "model.name=mine", "rewards.0.weight=2"])
    assert (config.sampling.group_size, config.sampling.max_new_tokens) == (3, 256)
    assert (config.data.train.path, config.model.name) == (str(tmp_path / "a.jsonl"), str(tmp_path / "mine"))
    assert (config.data.test.dataset, config.data.test.subset) == ("openai/gsm8k", "main")
    assert config.rewards[0].weight == 2


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("sampling.group_size=1", "group_size must be at least 2"),
        ("sampling.groupsize=4", "Did you mean `group_size`"),
        ("kl_coef=0.1", "Did you mean `algorithm.kl_coef`"),
        ("rewards.0.wieght=1", "Did you mean `weight`"),
        ("rewards=[{kind: length}, {kind: length}]", "a `name` of its own"),
        ("rewards=[{kind: function, path: mine}]", "file.py:name"),
        ("sampling.temperature=0", "sampling.temperature"),
        ("optimizer.learning_rate=.nan", "finite"),
        ("optimizer.schedule=cosine", "decay_steps"),
        ("reward_model=null", "no `reward_model` section"),
        ("rewards=[]", "rewards"),
        ("rewards=[{kind: luck}]", "math_answer"),
        ("rewards.7.weight=1", "no such place"),
        ("rounds.x=1", "no such place"),
        ("model={}", "model.name: required"),
        ("rounds", "KEY=VALUE"),
        ("rounds=[", "Correct the YAML"),
        ("rounds=&a [*a]", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_named(override, words):
    with pytest.raises(UserError, match=words):
        load_config("tiny", [override])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "must hold YAML keys"),
        (MINIMAL + "seed: 1\nseed: 2", "line 4: `seed` is given twice"),
        ("a:\n\tb", "line 2"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, words):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UserError, match=words):
        load_config(tmp_path / "job.yaml")


def test_the_schema_accepts_what_the_loader_does_and_no_typo(cli):
    schema = json.loads(cli("schema")[1])
    short = yaml.safe_load("{model: a/b, data: {train: a.csv}, judge: 'j.py:f', rewards: [{kind: length}]}")
    for settings in [short, *(load_config(name).model_dump(mode="json") for name in bundled_names())]:
        jsonschema.validate(settings, schema)
    with pytest.raises(jsonschema.ValidationError, match="groupsize"):
        jsonschema.validate(short | {"sampling": {"groupsize": 4}}, schema)


def test_every_setting_is_documented(cli):
    schema, page = (
        json.loads(cli("schema")[1]),
        (Path(__file__).parents[1] / "docs/configuration.md").read_text(),
    )
    keys = {key for section in [schema, *schema["$defs"].values()] for key in section.get("properties", ())}
    assert [key for key in keys if not re.search(rf"[`.]{key}[`.]", page)] == []
