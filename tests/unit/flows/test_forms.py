"""What the UI's forms take."""

import pytest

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
