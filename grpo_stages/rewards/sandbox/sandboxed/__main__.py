"""Reads a job from the file descriptor that is the first argument, sets its limits, and runs it."""

import json
import os
import resource
import site
import sys

from . import roles


def main() -> None:
    """Run the job."""
    with os.fdopen(int(sys.argv.pop()), encoding="utf-8") as file:
        job = json.load(file)
    if user := job["user"]:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for name, wanted in job["limits"].items():
        _, ceiling = resource.getrlimit(kind := getattr(resource, name))
        soft, hard = (each if ceiling == resource.RLIM_INFINITY else min(each, ceiling) for each in wanted)
        resource.setrlimit(kind, (soft, hard))
    site.setquit()  # Programs call `exit()`, which Python leaves undefined when it skips `site`.
    getattr(roles, job["role"])(**job["arguments"])


if __name__ == "__main__":
    main()
