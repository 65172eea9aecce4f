"""The arguments that several commands share."""

from typing import Annotated

from cyclopts import Parameter

WHOLE = Parameter(converter=lambda _, tokens: int(tokens[-1].value))  # cyclopts would round 1.5.
Number = Annotated[int | None, WHOLE]
Run = Annotated[str, Parameter(help="The run folder, or its address in a bucket.")]
ConfigName = Annotated[
    str,
    Parameter(
        help="A YAML file, or a bundled config: tiny, judged, calculator, quickstart, study, gsm8k or "
        "deepseekmath."
    ),
]
Overrides = Annotated[
    tuple[str, ...],
    Parameter(
        "--set",
        json_list=False,
        help="Settings to change, each as KEY=VALUE in YAML. KEY+=VALUE adds to a list.",
    ),
]
Repeated = Annotated[tuple[str, ...], Parameter(json_list=False)]
Direct = Annotated[
    bool, Parameter(help="Run without Prefect, which starts sooner and gives the same result.")
]
AsJson = Annotated[bool, Parameter(name="--json", help="Print the result as JSON.")]
NewPrompts = Annotated[bool, Parameter(help="Read the data again, and take up its new prompts.")]
Into = Annotated[str, Parameter(help="The folder of the new run.")]
Processes = Annotated[Number, Parameter(help="Apply the stored updates again on this many Ray ranks.")]
Port = Annotated[Number, Parameter(help="The Prefect server's port. The default is 4200.")]
