"""The flows behind the UI's forms. They take runs by name, under the runs folder."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from prefect import Flow, flow
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import FailedRun
from prefect.runtime import flow_run
from prefect.states import Completed, Failed, State
from prefect.types.entrypoint import EntrypointType
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from pydantic.json_schema import SkipJsonSchema

from ..grpo_stages.config.loading import bundled_names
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
from .reporting.display import counted, describe_audit
from .reporting.heldout import describe_evaluation
from .reporting.status import outcome_lines
from .reporting.ui_artifacts import SHOWN_DIGITS, show_audit, show_evaluation
from .server.dead_runs import HEARTBEAT_SECONDS, TAG, mark_dead_runs_crashed
from .server.form_words import for_form
from .server.pools import checked_job_variables
from .server.run_names import RUNS_VARIABLE, UnknownRunError, existing_run, no_such_run, run_path
from .server.schedules import fell_due_while_busy, pause_own_schedule
from .server.suspension import suspend

Empty = SkipJsonSchema[None]  # The UI shows this as a plain field. `| None` would get a pair of tabs.
Run = Annotated[str, Field(description="The run's name, which is its folder under the runs folder.")]
Into = Annotated[str, Field(description="A name for the new run.")]


def _text(about: str, example: str) -> Any:
    return Field(description=f"{about} For example: {example}")


def _overrides(when: str, example: str) -> Any:
    return _text(f"Settings that {when}, as KEY=VALUE with spaces between.", example)


def _described(key: str) -> Any:
    return Field(description=" ".join((fields_at(key)[0].description or "").split()))


_CONFIGS = f"A YAML file on the serving machine, or a bundled config: {', '.join(bundled_names())}."
ConfigName = Annotated[str, Field(description=_CONFIGS)]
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


def _without_traceback(record: logging.LogRecord) -> bool:
    """Prefect logs a Failed state as an unexpected exception. Leave only its message."""
    if record.exc_info and isinstance(error := record.exc_info[1], FailedRun):
        record.msg, record.args, record.exc_info = str(error), (), None
    return True


def _outcome(work: Callable[[], Status | State[Any]]) -> State[Any]:
    """Do the work, and return the flow's final state.

    A `GrpoFlowError` becomes the message of a Failed state, with no traceback. If the run waits for labels,
    the flow run is suspended.
    """
    logging.getLogger("prefect.flow_runs").addFilter(_without_traceback)
    try:
        with training.notices_in_run_log(for_form):
            result = work()
    except GrpoFlowError as error:
        is_paused = isinstance(error, UnknownRunError) and pause_own_schedule()
        return Failed(message=for_form(str(error)) + " The schedule is now paused." * is_paused)
    if isinstance(result, State):
        return result
    if result.state == "waiting":
        suspend(RunFolder(result.run))
    done = f"{counted(result.rounds_done, 'round')} done."
    return Completed(message=" ".join([done, *outcome_lines(result, SHOWN_DIGITS)]))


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
    overrides: Annotated[str, _overrides("replace the config's", "seed=1 sampling.temperature=0.7")] = "",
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
    overrides: Annotated[
        str, _overrides("change from the next round on", "optimizer.learning_rate=1e-5")
    ] = "",
    new_prompts: Annotated[
        bool, Field(description="Read the data again, and take up its new prompts.")
    ] = False,
) -> State[Any]:
    """Train a run further. Schedule this one: it skips a run that is busy, waiting or at its limit."""
    return _outcome(lambda: _tick(existing_run(run), rounds, max_rounds, patience, overrides, new_prompts))


@flow(name="rerun", flow_run_name=_named_after("into"), persist_result=False)
def rerun(
    run: Run,
    address: Annotated[str, _text("The stage to run again.", "round-001/step-0002/score")],
    into: Into,
    overrides: Annotated[str, _overrides("change for that stage", "rewards.0.weight=2")] = "",
) -> State[Any]:
    """Run one stage again from its stored inputs, and show how the output differs."""

    def work() -> State[Any]:
        comparison = training.rerun_flow.fn(
            existing_run(run), address, run_path(into), split_overrides(overrides)
        )
        return Completed(message=f"The output {'is identical' if comparison.identical else 'differs'}.")

    return _outcome(work)


@flow(name="fork", flow_run_name=_named_after("into"), persist_result=False)
def fork(
    run: Run,
    at: Annotated[
        str,
        _text("The first stage to run again, or the round to go on from, also as best or last.", "round-001"),
    ],
    into: Into,
    overrides: Annotated[str, _overrides("change from there on", "optimizer.learning_rate=1e-5")] = "",
) -> State[Any]:
    """Continue a run from any stage under a new name. The new run shares all earlier stages."""
    return _outcome(
        lambda: training.fork_flow.fn(existing_run(run), at, run_path(into), split_overrides(overrides))
    )


def _run_or_model(name: str) -> str:
    with suppress(UserError):
        return existing_run(name)
    return name.strip()


@flow(name="evaluate", flow_run_name=_named_after("model"), persist_result=False)
def evaluate(
    model: Annotated[str, Field(description="A run's name, a model's folder, or a hub id.")],
    data: Annotated[
        str, Field(description="A file of prompts. Leave it empty for the run's test sets.")
    ] = "",
    at: Annotated[
        str, _text("The policy to take from each run, or two from one run.", "round-000 best")
    ] = "",
    other: Annotated[str, Field(description="A second run or model to compare it with.")] = "",
    overrides: Annotated[str, _overrides("change how it is measured", "evaluation.samples=2")] = "",
    config: Annotated[
        str, Field(description="A config whose rewards and judge to use in place of the run's.")
    ] = "",
) -> State[Any]:
    """Score a run's policy or any model, with intervals, or compare two. It trains nothing."""

    def work() -> State[Any]:
        models, texts = (
            [_run_or_model(each) for each in (model, other) if each.strip()],
            split_overrides(overrides),
        )
        try:
            result = evaluating.evaluate(
                models,
                data.strip() or None,
                at.split(),
                texts,
                config.strip() or None,
                None,
                training.run_stages,
            )
        except UserError as error:  # A name with no owner is more often a mistyped run than a hub id.
            if bare := [each for each in models if "/" not in each and f"model {each}:" in str(error)]:
                raise UserError(f"{no_such_run(bare[0])} It was tried as a model: {error}") from error
            raise
        show_evaluation(result)
        return Completed(message=for_form(describe_evaluation(result)))

    return _outcome(work)


@flow(name="audit", flow_run_name=_named_after("run"), persist_result=False)
def audit(
    run: Run,
    recompute: Annotated[bool, Field(description="Also compute the scores and the updates again.")] = False,
    trust_code: Annotated[
        bool, Field(description="While recomputing, also run the run's own functions.")
    ] = False,
    processes: Annotated[
        int, Field(ge=0, description="How many Ray ranks to recompute on. With 0, Ray is not used.")
    ] = 0,
) -> State[Any]:
    """Check every hash, schema and lineage link. It completes only if the run is sound."""

    def work() -> State[Any]:
        result = api.audit(
            existing_run(run), recompute=recompute, trust_code=trust_code, processes=processes or None
        )
        show_audit(result)
        return (Completed if result.sound else Failed)(message=for_form(describe_audit(result)))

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
