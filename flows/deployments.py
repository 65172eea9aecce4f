"""The flows behind the UI's forms. They take runs by name, under the runs folder."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from prefect import Flow, flow
from prefect.deployments.runner import RunnerDeployment
from prefect.runtime import flow_run
from prefect.states import Completed, Failed, State
from prefect.types.entrypoint import EntrypointType
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from pydantic.json_schema import SkipJsonSchema

from ..grpo_stages.config.lookup import fields_at
from ..grpo_stages.core.log import log
from ..grpo_stages.operations.evaluation import evaluating
from ..grpo_stages.operations.opening import open_to_advance
from ..grpo_stages.operations.stopping import reason_to_stop
from ..storage import GrpoFlowError, RunFolder, Status, UserError
from ..storage.buckets.locations import BucketPath
from ..storage.errors import RunInUseError
from ..storage.labelling import Waiting
from . import api, training
from .reporting.display import describe_audit
from .reporting.heldout import describe_evaluation
from .reporting.ui_artifacts import show_audit, show_evaluation
from .server.dead_runs import HEARTBEAT_SECONDS, TAG, mark_dead_runs_crashed
from .server.pools import checked_job_variables
from .server.run_names import RUNS_VARIABLE, run_path
from .server.schedules import fell_due_while_busy, pause_own_schedule
from .server.suspension import suspend

Empty = SkipJsonSchema[None]  # The UI shows this as a plain field. `| None` would get a pair of tabs.
Run = Annotated[str, Field(description="The run's name: its folder under the runs folder.")]
Into = Annotated[str, Field(description="The name of the new run.")]
Address = Annotated[str, Field(description="Such as round-001/step-0002/score.")]
ForkPoint = Annotated[
    str, Field(description="A stage, such as round-001/step-0002/score, or a round: round-002, best or last.")
]
Overrides = Annotated[
    str, Field(description="KEY=VALUE in YAML, with spaces between: seed=1 sampling.temperature=0.7")
]


def _described(key: str) -> Any:
    return Field(description=" ".join((fields_at(key)[0].description or "").split()))


ConfigName = Annotated[str, Field(description="A bundled name, or a YAML file on the serving machine.")]
Limit = PositiveInt | Empty
Rate = NonNegativeFloat | Empty


def split_overrides(text: str) -> list[str]:
    """Split a form's text into overrides, at each `KEY=` that follows a space outside quotes and brackets."""
    overrides, depth = [""], 0
    for token in re.findall(
        r"""(?<![^\s=\[{,:])(?:"(?:\\.|[^"\\])*"|'[^']*')|\s+[\w.]+\+?=|\S|\s""", text.strip()
    ):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if depth <= 0 and token[0].isspace() and token.endswith("="):
            overrides.append(token.lstrip())
        else:
            overrides[-1] += token
    return [override for override in overrides if override]


def _outcome(work: Callable[[], Status | State[Any]]) -> State[Any]:
    """Do the work, and return the flow's final state.

    A `GrpoFlowError` becomes the message of a Failed state, with no traceback. If the run waits for labels,
    the flow run is suspended.
    """
    try:
        with training.notices_in_run_log():
            result = work()
    except GrpoFlowError as error:
        return Failed(message=str(error))
    if isinstance(result, State):
        return result
    if result.state == "waiting":
        suspend(RunFolder(result.run))
    return Completed(message=f"{result.rounds_done} rounds done.")


def _named_after(parameter: str) -> Callable[[], str]:
    return lambda: re.sub(r"[^\w.-]+", "-", flow_run.parameters[parameter])[:100] or "unnamed"


@flow(name="train", flow_run_name=_named_after("run"), persist_result=False)
def train(
    run: Run,
    config: ConfigName = "tiny",
    rounds: Annotated[NonNegativeInt | Empty, _described("rounds")] = None,
    learning_rate: Annotated[Rate, _described("optimizer.learning_rate")] = None,
    group_size: Annotated[Annotated[int, Field(ge=2)] | Empty, _described("sampling.group_size")] = None,
    kl_coef: Annotated[Rate, _described("algorithm.kl_coef")] = None,
    overrides: Overrides = "",
) -> State[Any]:
    """Start a run, or resume the one of that name. A field left empty keeps the config's value."""
    fields = {
        "rounds": rounds,
        "optimizer.learning_rate": learning_rate,
        "sampling.group_size": group_size,
        "algorithm.kl_coef": kl_coef,
    }
    settings = [
        *split_overrides(overrides),
        *(f"{key}={value}" for key, value in fields.items() if value is not None),
    ]
    return _outcome(lambda: training.train_flow.fn(config.strip(), run_path(run), settings))


def _tick(
    path: str, rounds: int, max_rounds: int | None, patience: int | None, overrides: str, new_prompts: bool
) -> Status | State[Any]:
    folder = RunFolder(path)
    folder.record()
    try:
        with folder.locked():
            waiting = Waiting.of(folder)
            if waiting and not waiting.is_answered and waiting.flow_run != str(flow_run.id):
                return Completed(name="Skipped", message=waiting.describe(folder))
            if not waiting and fell_due_while_busy(folder):
                return Completed(name="Skipped", message="The run was being trained when this tick fell due.")
            if reason := reason_to_stop(folder, max_rounds, patience):
                pause_own_schedule()
                return Completed(name="Skipped", message=reason)
            with open_to_advance(path, rounds, split_overrides(overrides), max_rounds, new_prompts) as opened:
                status = training.run_as_tasks(opened)
            if reason := reason_to_stop(folder, max_rounds, patience):
                log.info("%s", reason)
                pause_own_schedule()
            return status
    except RunInUseError:
        return Completed(name="Skipped", message="The run is being trained by another process.")


@flow(name="advance", flow_run_name=_named_after("run"), persist_result=False)
def advance(
    run: Run,
    rounds: Annotated[int, Field(description="How many rounds to add.", ge=1)] = 1,
    max_rounds: Annotated[Limit, Field(description="Stop once the run has this many rounds.")] = None,
    patience: Annotated[
        Limit, Field(description="Stop after this many rounds with no new best held-out score.")
    ] = None,
    overrides: Overrides = "",
    new_prompts: Annotated[
        bool, Field(description="Read the data again, and take up its new prompts.")
    ] = False,
) -> State[Any]:
    """Train a run further. Schedule this one: it skips a run that is busy, waiting or at its limit."""
    return _outcome(lambda: _tick(run_path(run), rounds, max_rounds, patience, overrides, new_prompts))


@flow(name="rerun", flow_run_name=_named_after("into"), persist_result=False)
def rerun(run: Run, address: Address, into: Into, overrides: Overrides = "") -> State[Any]:
    """Run one stage again from its stored inputs, and show how the output differs."""

    def work() -> State[Any]:
        comparison = training.rerun_flow.fn(
            run_path(run), address, run_path(into), split_overrides(overrides)
        )
        return Completed(message=f"The output {'is identical' if comparison.identical else 'differs'}.")

    return _outcome(work)


@flow(name="fork", flow_run_name=_named_after("into"), persist_result=False)
def fork(run: Run, at: ForkPoint, into: Into, overrides: Overrides = "") -> State[Any]:
    """Continue a run from any stage under a new name. The new run shares all earlier stages."""
    return _outcome(
        lambda: training.fork_flow.fn(run_path(run), at, run_path(into), split_overrides(overrides))
    )


def _run_or_model(name: str) -> str:
    with suppress(UserError):
        if RunFolder(path := run_path(name)).exists():
            return path
    return name.strip()


@flow(name="evaluate", flow_run_name=_named_after("model"), persist_result=False)
def evaluate(
    model: Annotated[str, Field(description="A run's name, a model's folder, or a hub id.")],
    data: Annotated[str, Field(description="A file of prompts. Empty stands for the run's test sets.")] = "",
    at: Annotated[str, Field(description="Each run's policy, with a space between: round-000 best.")] = "",
    other: Annotated[str, Field(description="A second run or model to compare it with.")] = "",
    overrides: Overrides = "",
) -> State[Any]:
    """Score a run's policy or any model, with intervals, or compare two. It trains nothing."""

    def work() -> State[Any]:
        models, texts = (
            [_run_or_model(each) for each in (model, other) if each.strip()],
            split_overrides(overrides),
        )
        result = evaluating.evaluate(
            models, data.strip() or None, at.split(), texts, None, None, training.run_stages
        )
        show_evaluation(result)
        return Completed(message=describe_evaluation(result))

    return _outcome(work)


@flow(name="audit", flow_run_name=_named_after("run"), persist_result=False)
def audit(
    run: Run,
    recompute: Annotated[bool, Field(description="Also recompute scores and updates.")] = False,
    trust_code: Annotated[bool, Field(description="Allow the run's own code to execute.")] = False,
    processes: Annotated[int, Field(ge=0, description="Ranks to recompute on. 0 needs no Ray.")] = 0,
) -> State[Any]:
    """Check every hash, schema and lineage link. It completes only if the run is sound."""

    def work() -> State[Any]:
        result = api.audit(
            run_path(run), recompute=recompute, trust_code=trust_code, processes=processes or None
        )
        show_audit(result)
        return (Completed if result.sound else Failed)(message=describe_audit(result))

    return _outcome(work)


def deployments(**options: Any) -> list[RunnerDeployment]:
    """Build the deployments of these flows. `options` go to `RunnerDeployment.from_flow`."""
    flows: list[Flow[..., Any]] = [train, advance, rerun, fork, evaluate, audit]
    options |= {"tags": [TAG], "entrypoint_type": EntrypointType.MODULE_PATH}
    made = [RunnerDeployment.from_flow(each, each.name, **options) for each in flows]
    for deployment in made:
        deployment.model_fields_set.discard("schedules")  # Otherwise registering again would delete them.
        # The server takes a field that was left empty only if its schema names no default.
        for field in deployment._parameter_openapi_schema.properties.values():
            if field.get("default") is None:
                field.pop("default", None)
    return made


def deploy(
    work_pool: str, runs: str, image: str | None = None, job_variables: dict[str, Any] | None = None
) -> None:
    """Register the deployments on a work pool, whose workers keep their runs in `runs`, a folder or a bucket.

    `image` is for a Docker or a Kubernetes pool. `job_variables` are those of the pool's job template.
    """
    variables = dict(job_variables or {}) | ({"image": image} if image else {})
    ours = {
        RUNS_VARIABLE: str(BucketPath.parse(runs) or runs),
        "PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(HEARTBEAT_SECONDS),
    }
    variables = checked_job_variables(work_pool, variables, ours)
    for deployment in deployments(work_pool_name=work_pool, job_variables=variables):
        deployment.apply(_sync=True)  # type: ignore[call-arg] # Also in a notebook.
    mark_dead_runs_crashed()
