"""Console output: log messages, and each command's result as text."""

import logging
import re
import shlex
from typing import TYPE_CHECKING, Any

from rich.console import Console

from ...grpo_stages.config.recipes import RECIPES
from ...storage import Address, Audit, Comparison
from ...storage.artifact import Artifact
from ...storage.audit import Finding
from ...storage.frames import Trace
from ...storage.pruning import Pruning
from ...storage.run_folder import RunFolder

if TYPE_CHECKING:
    from ...grpo_stages.operations.labels.importing import Imported

# Markup is off, so that brackets in a path or a prompt are printed as they are.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Escape the control characters in a text, so that a prompt or a rollout cannot control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


class NoticeHandler(logging.Handler):
    """A logging handler that prints to standard error, above any progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the message. A warning or an error is yellow, and begins with "Warning:"."""
        is_warning = record.levelno >= logging.WARNING
        console.print(
            ("Warning: " if is_warning else "") + printable(record.getMessage()),
            style="yellow" if is_warning else None,
        )


def figure(value: float | None, form: str) -> str:
    """Format a number with the format specification `form`. None becomes a dash."""
    return "-" if value is None else format(value, form)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 step" and "1,200 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_check(report: dict[str, Any]) -> str:
    """Return the text of `grpo-flow check`: the data, the first prompt, size estimates and warnings."""
    layout = ", ".join(f"{role} {name!r}" for role, name in report["train"]["layout"].items() if name)
    lines = [*report["summary"], f"Columns: {layout}.", f"Rewards: {', '.join(report['rewards'])}."]
    if report["rendered_prompt"] is not None:
        rule = "-" * 60
        lines += [f"First prompt as the model sees it ({report['rendered_prompt_tokens']} tokens):", rule]
        lines += [report["rendered_prompt"], rule]
        if report["rendered_exchange"]:
            lines += ["A made-up call and its result, as the model would see them:", rule]
            lines += [report["rendered_exchange"], rule]
    lines += [
        f"On a made-up rollout, {path} gives {value}."
        for path, value in (report["trial_values"] or {}).items()
    ]
    if report["judge_calls"]:
        uses = ", ".join(
            f"{count:,} for {use}" for use, count in report["judge_calls_by_use"].items() if count
        )
        lines.append(f"Judge calls, at most: {report['judge_calls']:,} rollouts ({uses}).")
    ranks, samplers = (report["estimate"][key] for key in ("ranks", "samplers"))
    titles = {
        "memory_gb": f"Memory of each of {ranks} ranks" if ranks > 1 else "Memory",
        "sampling_gb": f"Memory while vLLM samples, on a GPU of {report['estimate']['gpu_gb'] or 0:.0f} GB",
        "sampler_gb": f"Memory of each of {samplers} samplers" if samplers > 1 else "Memory of the sampler",
        "host_gb": "Host memory of rank 0, while it loads a model",
        "disk_gb": "Disk",
    }
    for key, title in titles.items():
        if not report["estimate"][key]:
            continue
        parts = dict(report["estimate"][key])
        total = parts.pop("total")
        shown = ", ".join(
            f"{name.replace('_', ' ')} {size:.1f}" for name, size in parts.items() if size >= 0.05
        )
        lines.append(f"{title}, estimated: {total:.1f} GB" + (f" ({shown})." if shown else "."))
    return printable("\n".join([*lines, *(f"Warning: {warning}" for warning in report["warnings"])]))


def describe_comparison(comparison: Comparison) -> str:
    """Return the text of `grpo-flow rerun`: the settings that changed, and how the files differ."""
    verdict = "is identical to" if comparison.identical else "differs from"
    lines = [
        *(f"Setting {key}: {old!r} -> {new!r}" for key, (old, new) in comparison.settings.items()),
        f"{comparison.rerun} {verdict} the original.",
        *(f"  {difference}" for difference in comparison.differences),
    ]
    return printable("\n".join(lines))


def place_of(finding: Finding) -> str:
    """Return the address of an audit's finding, with the parent run if it lies there."""
    return finding.address + (f" of the parent run {finding.parent}" if finding.parent else "")


def describe_audit(audit: Audit) -> str:
    """Return the text of `grpo-flow audit`: the verdict, up to 20 findings, and how to repair the run."""
    counts = f"{audit.artifacts} artifacts checked" + (
        f", {audit.recomputed} recomputed" if audit.recomputed else ""
    )
    verdict = "is sound" if audit.sound else "is broken"
    if audit.broken and all(finding.parent for finding in audit.broken):
        verdict = "depends on a broken run, though its own files are intact"
    lines = [f"{audit.run} {verdict}: {counts}."]
    for number, finding in enumerate(audit.broken[:20]):
        lines.append(f"{'Also' if number else 'First'} broken: {place_of(finding)}: {finding.message}.")
    if len(audit.broken) > 20:
        lines.append(f"And {len(audit.broken) - 20} more, which --json lists.")
    if audit.dependents:
        names = audit.dependents
        shown = names if len(names) <= 6 else [*names[:5], "...", names[-1]]
        lines.append(f"{len(audit.dependents)} artifact(s) depend on it: {', '.join(shown)}.")
    if audit.broken:
        owner = audit.broken[0].parent or "the run"
        lines.append(f"Restore it from a copy of {owner}, or fork at that address to make it again.")
    first = audit.broken[0].address if audit.broken else ""
    if Address.is_valid(first) and Address.parse(first).facts.is_checkpoint:
        lines.append(
            "`advance` rebuilds the newest checkpoint's files, and `prune --inexact` drops older ones."
        )
    if inexact := audit.not_reproducible_here:
        lines.append(
            f"Not reproducible here bit for bit: {len(inexact)} artifact(s), from {inexact[0].address} on, "
            "agree only up to rounding. Hardware, threads, ranks (see --processes), library versions or "
            "kernels differ."
        )
    return printable("\n".join([*lines, *audit.notes]))


def describe_pruning(pruning: Pruning, dry_run: bool) -> str:
    """Return the text of `grpo-flow prune`: the space freed, and how many checkpoints it had to keep."""
    models = f" and {len(pruning.reward_models)} reward model(s)" if pruning.reward_models else ""
    verb = "Would free" if dry_run else "Freed"
    lines = [f"{verb} {pruning.freed_bytes / 1e6:,.1f} MB from {len(pruning.pruned)} checkpoint(s){models}."]
    if pruning.kept_inexact:
        lines.append(
            f"Kept {len(pruning.kept_inexact)} that could not be rebuilt bit for bit, such as those from "
            "other hardware or versions, or a GPU without learner.deterministic. --inexact deletes those too."
        )
    return "\n".join(lines)


def describe_import(result: "Imported", run: str) -> str:
    """Return the text of `grpo-flow labels import`: what became of the file, and what to do next."""
    lines, advance = [], f"`grpo-flow advance {shlex.quote(run)}"
    if result.answered:
        lines.append(f"Stored {result.answered} labels that the run was waiting for.")
    if result.unanswered:
        lines.append(
            f"It {'goes on without' if result.goes_on else 'still waits for'} the other {result.unanswered}."
        )
    if result.goes_on:
        lines.append("Its flow run has been resumed." if result.resumed else f"Go on with {advance}`.")
    if result.round is not None:
        what = f"{result.pairs} pairs" if result.pairs else f"{result.labels} labels"
        lines.append(f"The reward model learns from {what} at the start of round {result.round}.")
    if result.known:
        lines.append(f"{result.known} row(s) added nothing new.")
    return printable("\n".join(lines))


def describe_trace(trace: Trace) -> str:
    """Return the text of `grpo-flow trace`: what sampled and scored a rollout, and what was trained on it."""
    trained = [each.reward_model + (" (replayed)" if each.replayed else "") for each in trace.trained]
    lines = [
        f"{trace.rollout_id}:\n{trace.completion}"
        if trace.messages
        else f"{trace.rollout_id}: {trace.completion!r}",
        f"Sampled by the policy of {trace.sampled_by} ({trace.policy_digest[:12]})."
        if trace.policy_digest
        else "Given with its prompt.",
        f"Reward {figure(trace.reward, '.3f')}, correct {trace.correct}"
        + (f", scored by {trace.scored_by}." if trace.scored_by else "."),
        f"Trained the policy: {trace.updated or 'never'}"
        + (f", because {trace.left_out}." if trace.left_out else "."),
        f"Trained the reward models: {', '.join(trained) or 'none'}.",
    ]
    return printable("\n".join(lines))


def describe_step(folder: RunFolder, update: Artifact, separator: str) -> str:
    """Return one line with the reward, the accuracy and the KL of the step that `update` ended."""
    scores = folder.require(update.address._replace(stage="score")).summary
    reward, accuracy = figure(scores["reward"], ".2f"), figure(scores["accuracy"], ".0%")
    parts = [f"reward {reward}", f"train accuracy {accuracy}", f"KL {figure(update.summary['kl'], '.4f')}"]
    if not RECIPES[update.manifest.settings["algorithm"]["name"]].is_on_policy:  # Rewards show no progress.
        parts = [f"loss {figure(update.summary['loss'], '.4f')}"]
    if (advantages := folder.input_of(update, "advantages")).manifest.settings.get("selection"):
        kept = [row["kept"] for row in advantages.rows("groups", ["kept"])]
        parts.append(f"trained on {sum(kept)} of {len(kept)} groups")
    if calls := folder.require(update.address._replace(stage="sample")).summary.get("tool_calls"):
        total = sum(calls.values())
        parts.append(f"tool calls {total} ({total - calls.get('ok', 0)} failed)")
    return separator.join(part for part in parts if not part.endswith(" -") or part is parts[0])
