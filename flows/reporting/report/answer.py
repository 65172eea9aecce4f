"""The sentences with which a run's report opens: what was done, what came of it, and what it cost."""

from collections import defaultdict
from datetime import timedelta
from statistics import fmean
from typing import Literal, NamedTuple

from ....grpo_stages.algorithms.paired import mean_interval
from ....grpo_stages.algorithms.pass_rates import wilson_bounds, wilson_interval
from ....grpo_stages.algorithms.ranking import pair_accuracy
from ....grpo_stages.config import Config, stored_config
from ....grpo_stages.monitoring.hacking_coverage import coverage
from ....grpo_stages.operations.evaluation.results import PairedDifference, paired_difference, per_prompt
from ....storage import Address, Artifact, Status
from ....storage.best_round import MEASURES, best_round, comparable_evaluations
from ....storage.comparison import compare
from ..display import counted, describe_comparison
from ..figures import Figures
from ..heldout import describe_heldout
from ..status import describe_changes


class Line(NamedTuple):
    """One answer: its topic, a few words in bold, the sentences behind them, and any command."""

    topic: str
    verdict: str
    text: str
    tone: Literal["", "good", "bad"] = ""
    command: str = ""


def _step(run: Figures, config: Config) -> str:
    recipe, prompts = config.algorithm.recipe, counted(config.prompts_per_step, "prompt")
    if recipe.data == "solutions" or any(each.summary["is_given"] for each in run.of_stage("sample")[-1:]):
        return f"A step trains on the given {'pairs' if recipe.takes_pairs else 'solutions'} of {prompts}."
    rewards = " + ".join(
        f"{each.weight:g} \N{MULTIPLICATION SIGN} {each.score_column}" for each in config.rewards
    )
    use = (
        "trains on those that the verifier calls right"
        if recipe.needs_verdicts
        else f"the reward is {rewards}"
    )
    sampler = "" if recipe.is_on_policy else " The starting policy samples them all."
    rollouts = counted(config.sampling.group_size, "rollout")
    return f"A step has {prompts} with {rollouts} each, and {use}.{sampler}"


def _method(run: Figures, config: Config, status: Status) -> Line:
    algorithm, data = config.algorithm.resolved(), config.algorithm.recipe.data
    has_beta = config.algorithm.recipe.loss in ("dpo", "gvpo")
    weight = f"`beta` is {algorithm.beta:g}" if has_beta else f"the KL term's weight is {algorithm.kl_coef:g}"
    sentences = [
        _step(run, config),
        f"The learning rate is {config.optimizer.learning_rate:g}, and {weight}.",
        "So training rewards show no progress, and the charts leave them out." * (data != "live"),
        "A curriculum chooses the prompts, so judge progress by the held-out figures."
        * bool(config.curriculum),
        f"Rollouts lag {counted(config.overlap.lag, 'update')} behind the policy." * bool(config.overlap.lag),
        "Only LoRA adapters are trained." * bool(config.lora),
        *(f"Round {round} changed {describe_changes(own)}." for round, own in status.changes.items()),
    ]
    return Line("Method", f"{algorithm.name} on {config.model.name}.", " ".join(filter(None, sentences)))


def _measure(key: str, evaluation: Artifact) -> str:
    has_model = key == "fixed_reward" and "reward_model" in evaluation.manifest.inputs
    return MEASURES[key] + ", without the reward model's part," * has_model


def _score(evaluation: Artifact, key: str) -> str:
    values, is_reward = list(per_prompt(evaluation)[key].values()), MEASURES[key] == "reward"
    low, high = (mean_interval if is_reward else wilson_interval)(values)
    form = ".3f" if is_reward else ".1%"
    interval = "" if low is None else f"95% interval {low:{form}} to {high:{form}}, "
    return f"{evaluation.summary[key]:{form}} ({interval}{counted(len(values), 'prompt')})"


def _best(run: Figures, path: str) -> Line:
    export = f"grpo-flow export {path} my-model"
    if (best := best_round(run.folder)) is None:
        text = "That needs evaluation, and a verifier or a reward besides the run's own reward model."
        text = text if run.of_stage("evaluate") else "The run has had no evaluation."
        return Line("Best round", "No round has a held-out score.", text, command=export * bool(run.steps))
    key, evaluations = comparable_evaluations(run.folder)
    score = _score(evaluation := run.folder.require(Address(best.round, None, "evaluate")), key)
    if key == "sampled_accuracy" and evaluation.summary["accuracy"] is not None:
        score += f", and its greedy accuracy is {evaluation.summary['accuracy']:.1%}"
    ends = {each.address.round: each for each in (evaluations[0], evaluations[-1])}
    others = [
        f"Round {round} has {_score(each, key)}." for round, each in ends.items() if round != best.round
    ]
    text = " ".join([f"Its held-out {_measure(key, evaluation)} is {score}.", *others])
    if len(evaluations) < sum(each.address.step is None for each in run.of_stage("evaluate")):
        text += " Rounds that were measured in another way, as by another judge, are not compared."
    if best.round == 0 and not others:
        return Line("Best round", "Only the starting policy has been measured.", text)
    if best.round == 0:
        return Line("Best round", "No round has beaten the starting policy.", text, "bad")
    at = f"round-{best.round:03d}" if best.round <= run.folder.rounds_done() else evaluation.address
    return Line("Best round", f"Round {best.round}.", text, command=f"{export} --at {at}")


def _gain(evaluations: list[Artifact]) -> PairedDifference | None:
    """Compare the last round with the first. The best round would flatter the run, since it was picked."""
    if len(evaluations) < 2:
        return None
    return paired_difference(per_prompt(evaluations[0]), per_prompt(evaluations[-1]))


def _ranking(run: Figures, training: Artifact) -> tuple[str, float, float]:
    """Say how well a reward model ranks within groups. Return the sentence, and the ends of its interval."""
    when = "after" if training.summary["trained"] else "before"
    examples = run.folder.input_of(training, "examples")
    group_of = {
        row["rollout_id"]: row["group_id"]
        for name in {"heldout", "heldout_labels"}.intersection(examples.table_names)
        for row in examples.rows(name, ["rollout_id", "group_id"])
    }
    groups = defaultdict(list)
    for row in training.rows("heldout_scores"):
        groups[group_of[row["rollout_id"]]].append((row[f"score_{when}"], row["label"]))
    counts = [pairs for group in groups.values() if (pairs := pair_accuracy([group])[1])]
    if not counts:
        return "No held-out group has a better and a worse rollout, so its ranking is not measured.", 0, 1
    # The pairs of one group are not independent, so the interval counts groups, by Kish's effective number.
    share = training.summary[f"accuracy_{when}"]
    low, high = wilson_bounds(share, sum(counts) / fmean(counts, counts))
    return (
        f"At its last training it ranked {share:.0%} of {counted(sum(counts), 'held-out pair')} within "
        f"{counted(len(counts), 'group')} correctly (95% interval {low:.0%} to {high:.0%}), where chance is "
        f"50%. Its pooled AUC is {training.summary[f'auc_{when}']:.2f}.",
        low,
        high,
    )


def _reward_model(run: Figures) -> Line:
    topic = "Did the reward model help?"
    if not (trainings := run.of_stage("reward_train")):
        return Line(topic, "The run has trained none.", "")
    ranking, low, high = _ranking(run, trainings[-1])
    scores, (_, measured) = run.scores_where("learns_from_reward"), comparable_evaluations(run.folder)
    kinds = {each["kind"] for step in scores for each in step.manifest.settings["rewards"] if each["weight"]}
    if "reward_model" not in kinds:
        return Line(topic, "No step has learnt from its scores.", ranking)
    if kinds == {"reward_model"} and len(scores) == len(run.of_stage("score")) and (gain := _gain(measured)):
        first, last = measured[0].address.round, measured[-1].address.round
        change = f"{gain.value:+.3f}" if gain.measure == "reward" else f"{100 * gain.value:+.1f} points"
        noise = "is more than noise" if gain.is_significant else "could be noise"
        text = (
            f"It was the only reward. From round {first} to {last}, the held-out {gain.measure} changed "
            f"by {change}, which {noise} (p = {gain.p_value:.2g}). {ranking}"
        )
        if not gain.is_significant:
            return Line(topic, "Not that this run can show.", text)
        return Line(topic, "Yes.", text, "good") if gain.value > 0 else Line(topic, "No.", text, "bad")
    text = ranking + " To be sure, compare the run with a fork that lacks it." * (len(kinds) > 1)
    if run.warnings:
        return Line(topic, "The policy seems to exploit it.", text, "bad")
    if low > 0.5:
        return Line(topic, "Probably.", text, "good")
    return (
        Line(topic, "Probably not.", text, "bad")
        if high < 0.5
        else Line(topic, "Not that this run can show.", text)
    )


def _hacking(run: Figures, config: Config) -> Line:
    topic, settings = "Reward hacking", config.reward_hacking
    if run.warnings:
        return Line(topic, "The check found signs of it.", "The rollouts are below.", "bad")
    steps = coverage(run.folder, run.scores_where("is_on_policy"), settings.window_steps)
    if not steps.learned:
        return Line(
            topic, "The check did not run.", "It needs a learned reward on the policy's own rollouts."
        )
    if steps.off == steps.learned:
        return Line(topic, "The check was off.", "`reward_hacking.action` was `ignore`.")
    off = f" It was off at {steps.off}." * bool(steps.off)
    if not steps.checked:
        text = "It needs three steps, and verdicts on six of their groups, from a verifier or random labels."
        return Line(topic, "The check did not run.", text + off)
    text = f"It had enough verdicts at {steps.checked} of {counted(len(run.of_stage('score')), 'step')}.{off}"
    return Line(topic, "The check ran, and found nothing.", text, "" if steps.off else "good")


def _cost(run: Figures, status: Status) -> Line:
    usage, time = status.usage, timedelta(seconds=round(sum(each.seconds for each in status.rounds)))
    sentences = [f"It trained on {counted(usage.trained_tokens, 'token')}, and its stages took {time}."]
    if labels := run.of_stage("label"):
        rollouts = sum(each.manifest.files["rollouts.parquet"].rows or 0 for each in run.of_stage("sample"))
        sentences.append(
            f"The reward model got {counted(labels[-1].summary['spent'], 'label')}, for "
            f"{counted(rollouts, 'training rollout')}."
        )
    if imported := sum(each.manifest.files["labels.parquet"].rows or 0 for each in run.of_stage("imported")):
        sentences.append(f"It also took in {counted(imported, 'imported label')}.")
    if usage.judge_input_tokens:
        sentences.append(
            f"The judge read {usage.judge_input_tokens:,} tokens, and wrote {usage.judge_output_tokens:,}."
        )
    if run.folder.inheritance:
        sentences.append("These figures include the stages that it shares with its parent.")
    tokens, calls = counted(usage.sampled_tokens, "sampled token"), counted(usage.judge_calls, "label")
    return Line("Cost", f"{tokens}, and {calls} from a judge.", " ".join(sentences))


def _rerun(run: Figures) -> Line:
    assert run.folder.inheritance is not None
    parent, at, _ = run.folder.inheritance
    old, new = parent.find(at), run.folder.find(at)
    text = describe_comparison(compare(old, new)) if old and new else "There are not two results to compare."
    return Line("Rerun", f"It ran only {at} again.", f"All earlier figures are its parent's.\n{text}")


def answer_of(run: Figures, status: Status, path: str) -> list[Line]:
    """Return the lines with which a run's report opens. `path` is the run as a command takes it."""
    config = stored_config(run.folder)
    if run.record.is_evaluation:
        own = [each for each in run.of_stage("evaluate") if not run.folder.inherits(each.address)]
        text = "\n".join(describe_heldout("Held-out", each.summary) for each in own)
        return [Line("Evaluation", "This folder holds an evaluation, which trains nothing.", text)]
    if status.is_rerun:
        return [_rerun(run), _method(run, config, status)]
    return [
        _method(run, config, status),
        _best(run, path),
        _reward_model(run),
        _hacking(run, config),
        _cost(run, status),
    ]
