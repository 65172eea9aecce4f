"""Why an update did not train on some of its step's rollouts."""

from .artifact import Artifact


def left_out(advantages: Artifact) -> dict[str, str]:
    """Return the reason for each rollout that an `advantage` stage did not keep, by rollout id."""
    groups = {row["group_id"]: row for row in advantages.rows("groups")}

    def reason(rollout_id: str) -> str:
        group = groups[rollout_id.rpartition(".")[0]]
        if group["kept"] and advantages.manifest.settings.get("selection"):
            return "it is not among its group's best and worst rollouts"
        if group["kept"]:
            return "it is in no pair of a better and a worse rollout"
        if group["has_signal"]:
            return "the step had enough groups without it"
        return "its group's rewards do not differ" if group["scored"] else "its group got no reward"

    rows = advantages.rows("advantages", ["rollout_id", "kept"])
    return {row["rollout_id"]: reason(row["rollout_id"]) for row in rows if not row["kept"]}
