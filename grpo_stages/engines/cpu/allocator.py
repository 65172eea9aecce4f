"""Whether freed CPU memory is kept for the next step, as torch's CUDA allocator keeps its own."""

import ctypes
import os
import platform

import psutil

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4  # From glibc's malloc.h.
SETTLING_STEPS = 2  # The optimizer's state comes with the first, and the second finds room around it.
MAX_GROWTH = 1.1


def _configure(options: dict[int, int]) -> None:
    is_users_choice = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_users_choice:
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def keep_freed_memory() -> None:
    """Otherwise glibc returns every large tensor to the kernel, and each step faults its pages in afresh."""
    # No fast bins, for small free pieces would keep large ones from joining.
    _configure({_M_MXFAST: 0, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def return_freed_memory() -> None:
    """For a rank, in whose heap the gathered layers would leave holes of twice the size of all it holds."""
    _configure({_M_MMAP_THRESHOLD: 2**18})


class MemoryTrimmer:
    """Kept memory fragments, and so creeps up. This gives the free part back before that adds up."""

    def __init__(self) -> None:
        self._resident: list[int] = []  # After each step since the last trim.

    def trim(self) -> None:
        self._resident.clear()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def after_step(self) -> None:
        self._resident.append(psutil.Process().memory_info().rss)
        if self._resident[-1] > MAX_GROWTH * max(self._resident[:SETTLING_STEPS]):
            self.trim()
