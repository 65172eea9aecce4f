import json
import re

import jsonschema
import pytest
import yaml
from places import ROOT

from grpo_flow.grpo_stages.config.fields import FreeOnResume, SettledAt
from grpo_flow.grpo_stages.config.loading import bundled_names, load_config
from grpo_flow.grpo_stages.config.lookup import marks_along
from grpo_flow.storage import UserError
from grpo_flow.storage.manifest import flatten

MINIMAL = "model: {name: some/model}\ndata: {train: train.jsonl}\n"


@pytest.mark.parametrize("name", ["tiny", "judged", "quickstart", "gsm8k", "deepseekmath"])
def test_every_bundled_config_loads(name):
    assert name in bundled_names()
    assert load_config(name).reward_model.replay_fraction == 0.1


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
        ("optimizer.decay_steps=5", "decay_steps"),
        ("reward_model=null", "no `reward_model` section"),
        ("rewards=[]", "rewards"),
        ("rewards=[{kind: luck}]", "math_answer"),
        ("rewards.7.weight=1", "no such place"),
        ("rounds.x=1", "no such place"),
        ("model={}", "model.name: required"),
        ("data.train={path: a.csv, encoding: klingon}", "is no text encoding"),
        ("algorithm.name=grop", "'grpo'"),
        ("rounds", "KEY=VALUE"),
        ("rounds=[", "Correct the YAML"),
        ("rounds=&a [*a]", "aliases"),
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


def test_every_setting_has_a_description_and_the_docs_show_it(cli):
    schema = json.loads(cli("schema")[1])
    page = (ROOT / "docs/reference/configuration.md").read_text()
    settings = [
        each
        for section in [schema, *schema["$defs"].values()]
        for each in section.get("properties", {}).items()
    ]
    assert len(settings) > 130
    for key, setting in settings:
        assert re.fullmatch(r"[A-Z].*\.", setting["description"]), key
        assert key == "kind" or setting["description"].partition(" See docs/")[0] in page, key


FREE = """rounds
    checkpoint.every_steps reward_hacking.action reward_hacking.window_steps reward_hacking.threshold
    overlap.concurrent trackers ray.address ray.cpus_per_worker ray.retries ray.wait_seconds ray.stall_seconds
    learner.processes learner.device learner.token_budget learner.activation_checkpointing
    learner.offload learner.deterministic
    learner.matmul learner.batching sampling.engine sampling.replicas sampling.devices
    sampling.max_logprob_gap
    sampling.vllm.gpu_memory_utilization sampling.vllm.enforce_eager sampling.vllm.tensor_parallel_size
    sampling.vllm.options.a judge.timeout_seconds judge.memory_mb judge.on_error rewards.0.timeout_seconds
    rewards.0.memory_mb rewards.0.on_error max_unscored_steps reward_hacking.kl_rollouts labels.share
    labels.limit labels.choice tool_calls.timeout_seconds tool_calls.workers tool_calls.memory_mb
    tool_calls.python.sandbox tool_calls.python.max_concurrency"""


def test_only_the_settings_of_how_and_how_long_may_change_on_resume():
    # Users' own keys may have the names of settings.
    overrides = [
        "judge={path: a.py, kwargs: {rounds: 1, on_error: 1}}",
        "rewards=[{kind: function, path: a.py}]",
    ]
    overrides += ["labels={}"]
    overrides += ["lora={}", "reward_model.lora={}", "sampling.vllm.options.a=1", "data.test_sets.path=a.csv"]
    keys = [key for key, _ in flatten(load_config("tiny", overrides).model_dump(mode="json"))]
    assert {key for key in keys if marks_along(key, FreeOnResume)} == set(FREE.split())


@pytest.mark.parametrize(
    ("key", "stage"),
    [
        *((key, "model") for key in ("model.revision", "lora", "lora.rank")),
        *((key, "prompts") for key in ("data.system_prompt", "data.chat_template_kwargs", "tools")),
        ("sft.steps", "sft"),
        *((key, None) for key in ("reward_model.lora", "data.train.size", "rewards.0.kwargs.model")),
    ],
)
def test_a_setting_that_acts_once_says_where(key, stage):
    assert marks_along(key, SettledAt) == ([SettledAt(f"round-000/{stage}")] if stage else [])


def test_only_settings_that_are_paths_become_absolute(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "model: ./m\ndata: {train: a/b, test_sets: {path: c.csv}, system_prompt: ./d.csv}\njudge: j.py:f\n"
        "rewards: [{kind: classifier, model: ./k}, {kind: function, path: r.py, kwargs: {path: e.py}}]"
    )
    config = load_config(tmp_path / "job.yaml", ["data.test_sets.path.encoding=cp932", "judge.on_error=skip"])
    paths = [
        config.model.name,
        config.data.test_sets["path"].path,
        config.judge.path,
        config.rewards[0].model.name,
        config.rewards[1].path,
    ]
    assert paths == [str(tmp_path / name) for name in ("m", "c.csv", "j.py:f", "k", "r.py")]
    assert (config.data.train.dataset, config.data.system_prompt, config.rewards[1].kwargs) == (
        "a/b",
        "./d.csv",
        {"path": "e.py"},
    )
