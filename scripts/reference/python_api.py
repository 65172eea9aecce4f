"""The reference of the Python API, from its signatures and docstrings."""

import inspect
import re
from typing import Any

from pydantic import BaseModel

from grpo_flow import storage
from grpo_flow.flows import api, deployments, training
from grpo_flow.grpo_stages.operations.evaluation import results
from grpo_flow.storage import audit, frames, status, usage

FUNCTIONS = {
    api: [name for name in api.__all__ if name != "Config"],
    training: ["train_flow", "advance_flow", "rerun_flow", "fork_flow"],
    deployments: ["deploy"],
    storage: ["read_status", "open_run"],
}
RESULTS = [
    *(status.Status, status.RoundSummary, status.HeldOut, usage.Usage),
    *(
        results.Evaluation,
        results.PairedDifference,
        audit.Audit,
        audit.Finding,
        storage.Comparison,
        frames.Trace,
        frames.Training,
    ),
]


def _function(name: str, function: Any) -> str:
    function = getattr(function, "fn", function)  # A Prefect flow wraps its function.
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=inspect.Parameter.empty)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    call = signature.replace(parameters=bare, return_annotation=inspect.Signature.empty)
    returned = re.sub(r"\b(\w+\.)+|'", "", inspect.formatannotation(signature.return_annotation))
    return f"\n### {name}\n\n```text\n{name}{call} -> {returned}\n```\n\n{inspect.getdoc(function)}\n"


def _result(model: type[BaseModel]) -> str:
    source = inspect.getsource(model)
    fields = source.split('"""', 2)[2].partition("    @")[0]
    for name, computed in model.model_computed_fields.items():
        kind = computed.wrapped_property.fget.__annotations__["return"].__name__
        fields = f"{fields.rstrip()}\n    {name}: {kind}  # {computed.description}"
    base = model.__mro__[1]
    more = "" if base is BaseModel else f"\nIt also has the fields of `{base.__name__}`.\n"
    body = inspect.cleandoc(fields).strip()
    return f"\n### {model.__name__}\n\n{inspect.getdoc(model)}\n{more}\n```text\n{body}\n```\n"


def written() -> str:
    """Return a section for each public function, and for each kind of result."""
    parts = []
    for module, names in FUNCTIONS.items():
        parts += [f"\n## `{module.__name__}`\n", *(_function(name, getattr(module, name)) for name in names)]
    methods = (each for each in vars(frames.StoredRun).items() if not each[0].startswith("_"))
    parts += [
        "\n## What `open_run` returns\n",
        *(_function(f"run.{name}", method) for name, method in methods),
    ]
    return "".join([*parts, "\n## Results\n", *map(_result, RESULTS)])
