"""What the UI's forms take."""

import re
import shutil

import pytest

from grpo_flow.flows import api
from grpo_flow.grpo_stages.config.loading import bundled_names
from grpo_flow.storage import UserError


@pytest.mark.parametrize(
    "name", ["../up", "/etc", "a/../../b", "", ".hidden", "link/x", "x" * 300, "run/inside"]
)
def test_a_run_name_stays_under_the_runs_folder(name, tmp_path, monkeypatch):
    from grpo_flow.flows.server.run_names import run_path

    (tmp_path / "runs/run").mkdir(parents=True)
    (tmp_path / "runs/run/run.json").touch()
    (tmp_path / "runs/link").symlink_to(tmp_path)
    monkeypatch.setenv("GRPO_FLOW_RUNS", str(tmp_path / "runs"))
    assert run_path(" team/try-1 ") == str(tmp_path / "runs/team/try-1")
    with pytest.raises(UserError):
        run_path(name)


def test_the_forms_overrides_split_outside_quotes_and_brackets():
    from grpo_flow.flows.deployments import split_overrides

    parts = [
        "seed=1",
        "data.system_prompt='Say x=1'",
        "rewards=[{kind: format, name: a b=c}]",
        "x=It's so",
        "y=2",
    ]
    assert split_overrides(" " + " ".join(parts)) == split_overrides("\n".join(parts) + "\n") == parts


def test_every_field_of_every_form_is_described():
    from grpo_flow.flows.deployments import deployments

    forms = {each.name: each._parameter_openapi_schema.properties for each in deployments()}
    assert [
        key for form in forms.values() for key, field in form.items() if not field.get("description")
    ] == []
    assert forms["train"]["kl_coef"]["description"].startswith("The weight β of the KL term.")
    assert all(name in forms["train"]["config"]["description"] for name in bundled_names())


@pytest.fixture
def runs(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setenv("GRPO_FLOW_RUNS", str(tmp_path))
    return shutil.copytree(tiny_run, tmp_path / "first").parent


def test_the_forms_own_examples_work(runs, small):
    from grpo_flow.flows.deployments import deployments, split_overrides

    forms = {
        each.name: {
            key: field["description"].partition("For example: ")[2]
            for key, field in each._parameter_openapi_schema.properties.items()
        }
        for each in deployments()
    }
    overrides = {name: split_overrides(form["overrides"]) for name, form in forms.items() if name != "audit"}
    assert all(overrides.values())
    api.train("tiny", run := runs / "small", [*small, *overrides["train"]], direct=True)
    assert not api.rerun(
        run, forms["rerun"]["address"], runs / "again", overrides["rerun"], direct=True
    ).identical
    assert api.fork(run, forms["fork"]["at"], runs / "other", overrides["fork"], direct=True).changes
    assert api.advance(run, 1, overrides["advance"], direct=True).changes
    assert api.evaluate(run, at=forms["evaluate"]["at"].split(), overrides=overrides["evaluate"]).difference


@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        (
            lambda runs: api.train("tiny", runs / "first", ["seed=1", "rounds=1", "steps_per_round=2"]),
            r"^first has other settings: seed: 0 in the run, 1 now\. steps.* use the `advance` form\. With "
            r"KEY=VALUE in `overrides`, .* Another name in `run` starts afresh\.$",
        ),
        (lambda runs: api.train("tiny", runs / "new", ["seed"]), "^`overrides` takes KEY=VALUE"),
        (lambda runs: api.train("tiny", runs / "new", ["seed=[1"]), "^`overrides` seed"),
        (lambda runs: api.advance(runs / "first", 1, ["epochs=2"]), "with `rounds` instead"),
        (
            lambda runs: api.fork(runs / "first", "best", runs / "first"),
            "^first is inside .* another name in `into`",
        ),
        (lambda runs: api.evaluate("a/b"), "with `data`, or a `config`"),
    ],
)
def test_a_cure_names_the_forms_fields_on_one_line(mistake, cure, runs):
    from grpo_flow.flows.server.form_words import for_form

    with pytest.raises(UserError) as caught:
        mistake(runs)
    message = for_form(str(caught.value))
    assert re.search(cure, message), message
    assert not re.search(rf"\n|--\w|{runs}", message)


def test_a_command_that_has_no_form_keeps_its_path(runs):
    from grpo_flow.flows.server.form_words import for_form

    command = f"`grpo-flow labels import {runs}/first FILE --wait`"
    assert for_form(f"{runs}/first needs {command}.") == f"first needs {command}."


def test_an_unknown_run_lists_the_runs(runs):
    from grpo_flow.flows.server.run_names import existing_run

    for inner in ("team/second", "first/parent"):
        (runs / inner).mkdir(parents=True)
        (runs / inner / "run.json").touch()
    with pytest.raises(UserError, match=r"no run 'frist'\. The runs are: first, team/second\.$"):
        existing_run("frist")


def test_runs_with_similar_names_have_their_own_artifact_keys(tmp_path):
    from grpo_flow.flows.reporting.ui_artifacts import key_of

    keys = {key_of(str(tmp_path / name), "summary") for name in ("実験", "比較", "a_b", "a-b", "team/a-b")}
    assert len(keys) == 5 and all(re.fullmatch("[a-z0-9-]+", key) for key in keys)
