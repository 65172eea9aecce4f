"""The command that starts Python inside bubblewrap, with a view of nothing but programs and libraries."""

import itertools
import os
import shutil
import site
import subprocess
import sys
from functools import cache
from pathlib import Path

from ....storage import UserError

HERE = Path(__file__).resolve().parent
PYTHON = [str(Path(sys.executable).resolve()), "-S", "-P", "-B", "-m", "sandboxed"]
ENVIRONMENT = {
    "PATH": os.pathsep.join([str(Path(PYTHON[0]).parent), "/usr/bin", "/bin"]),
    "PYTHONPATH": os.pathsep.join([str(HERE), *site.getsitepackages()]),
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    # Each thread and each of malloc's arenas would count toward the limits.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"), "1"),
}
CURE = (
    "Install it with `sudo apt install bubblewrap` (or `dnf`, or from conda-forge), and allow it to make "
    "namespaces: docs/reference/code.md says how. To run the code with your own rights, set `sandbox: false`."
)
SPARE_USERS = range(61184, 65520)  # systemd keeps these ids free of accounts.
_programs = itertools.count()


def spare_user() -> int | None:
    """Return a user id of its own for one program if we are root, whose processes the kernel never limits."""
    maps = (map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines())
    if os.geteuid() or not any(
        at <= SPARE_USERS[0] and at + count > SPARE_USERS[-1] for at, _, count in maps
    ):
        return None
    return SPARE_USERS[(os.getpid() * 997 + next(_programs)) % len(SPARE_USERS)]


@cache
def _options() -> str:
    if not shutil.which("bwrap"):
        raise UserError(f"The policy's code runs inside bubblewrap, which is not installed. {CURE}")
    return subprocess.run(["bwrap", "--help"], capture_output=True, text=True, check=False).stdout


def _visible() -> list[str]:
    """List what is mounted read-only. /usr is not mounted whole, since containers keep projects there."""
    roots = ("/", "/usr", "/usr/local", sys.base_prefix, Path(sys.base_prefix).resolve())
    folders = [str(Path(root, name)) for root in roots for name in ("bin", "lib", "lib64")]
    files = ["/etc/ld.so.cache", "/usr/share/zoneinfo", PYTHON[0], str(HERE / "sandboxed")]
    return list(dict.fromkeys([*folders, *site.getsitepackages(), *files]))


def command(scratch_bytes: int, *, changes_user: bool) -> list[str]:
    """Return the arguments that go before `PYTHON`. The only writable folders are in memory."""
    size = ["--size", str(scratch_bytes)] if "--size" in _options() else []  # It came with bubblewrap 0.7.
    rights = ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if changes_user else ["--unshare-user"]
    arguments = [str(shutil.which("bwrap")), "--die-with-parent", "--cap-drop", "ALL", *rights]
    arguments += [f"--unshare-{name}" for name in ("net", "pid", "ipc", "uts", "cgroup-try")]
    arguments += ["--proc", "/proc", "--dev", "/dev"]
    for folder in ("/tmp", "/dev/shm"):
        arguments += ["--perms", "1777", *size, "--tmpfs", folder]
    for path in filter(os.path.exists, _visible()):
        # Left to itself, bubblewrap may make a parent folder that only root can enter.
        arguments += ["--perms", "0755", "--dir", str(Path(path).parent), "--ro-bind", path, path]
    return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
