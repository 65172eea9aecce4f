import os
import shutil

import pytest

os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_SERVER_API_HOST="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    AWS_EC2_METADATA_DISABLED="true",
)
for name in ("PREFECT_API_URL", "PREFECT_API_KEY", "PREFECT_PROFILE", "RAY_ADDRESS"):
    os.environ.pop(name, None)

from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither core is left alone with one of them at the end."""
    longest = ("test_serving.py", "test_advance.py", "test_crashes.py", "test_prefect.py", "test_stopping.py")
    longest += ("test_manual.py", "test_report_figures.py")
    items.sort(key=lambda item: item.path.name not in longest)


def pytest_runtest_setup(item):
    """`scripts/gpu-check --small` rehearses on the CPU the GPU tests that take the `gpu` fixture."""
    if item.get_closest_marker("gpu"):
        import torch

        is_rehearsed = "GRPO_FLOW_REHEARSAL" in os.environ and "gpu" in item.fixturenames
        if not (torch.cuda.is_available() or is_rehearsed):
            pytest.skip("no GPU")


@pytest.fixture(scope="session", autouse=True)
def prefect_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("prefect")
    os.environ.update(PREFECT_HOME=str(home), GRPO_FLOW_CACHE=str(tmp_path_factory.mktemp("cache")))
    return home


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """An unbroken run of the bundled `tiny`. Not to be changed: `tiny_copy` is for that."""
    from grpo_flow.flows.api import train

    run = tmp_path_factory.mktemp("tiny") / "run"
    train("tiny", run, direct=True)
    return run


@pytest.fixture
def tiny_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "copy")


@pytest.fixture(scope="session")
def warm_model(tiny_run, tmp_path_factory):
    """A model folder that gets about half of the sums right."""
    from grpo_flow.flows.api import export

    folder = tmp_path_factory.mktemp("warm") / "model"
    export(tiny_run, folder, at="round-000/sft")
    return folder


@pytest.fixture(scope="session")
def small(warm_model):
    """Overrides of `tiny` for a run of about a second."""
    return [
        f"model.name={warm_model}",
        "sft=null",
        "rounds=2",
        "steps_per_round=3",
        "prompts_per_step=3",
        "sampling.group_size=4",
        "reward_model.initial_prompts=8",
        "reward_model.heldout_prompts=4",
        "evaluation.max_prompts=8",
    ]


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A model folder with random weights, and a chat template that writes tool calls."""
    from places import ROOT
    from scripted import write_model

    template = (ROOT / "configs/chatml_tools.jinja").read_text()
    return write_model(tmp_path_factory.mktemp("chat") / "model", template=template)


@pytest.fixture(scope="session")
def with_tools(chat_model, tmp_path_factory):
    """Overrides of `tiny` for a short run, whose model has learnt to roll a die once or twice."""
    from runs import write_jsonl
    from toolbox import __file__ as file

    from grpo_flow.flows.api import export, train

    folder = tmp_path_factory.mktemp("rolling")
    roll = [
        {"role": "assistant", "content": None, "tool_calls": [{"name": "roll"}]},
        {"role": "tool", "content": 7},
    ]
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"Go {n * 37 % 101}"},
                *roll * (1 + n // 2 % 2),
                {"role": "assistant", "content": str(n % 2)},
            ],
            "answer": "1",
        }
        for n in range(60)
    ]
    settings = [
        f"data={{train: {write_jsonl(folder / 'rows.jsonl', rows)}, test: null}}",
        f"tools=['{file}:roll']",
        *("prompts_per_step=2", "steps_per_round=2", "sampling={group_size: 4, max_new_tokens: 200}"),
        *("reward_model.initial_prompts=4", "reward_model.heldout_prompts=2", "evaluation.max_prompts=4"),
    ]
    warm_start = [
        f"model.name={chat_model}",
        "sft={steps: 150, batch_size: 8, learning_rate: 1e-2}",
        "rounds=0",
    ]
    train("tiny", folder / "run", [*settings, *warm_start], direct=True)
    export(folder / "run", folder / "model")
    return [*settings, f"model.name={folder / 'model'}", "sft=null", "rounds=2"]


@pytest.fixture(scope="module")
def page():
    from served import open_page

    with open_page() as page:
        yield page


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process: (exit code, standard output, standard error)."""
    import logging

    from grpo_flow.flows.cli import main

    def call(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return (code, *capsys.readouterr())

    yield call
    log = logging.getLogger("grpo_flow")
    log.handlers, log.propagate = [], True
