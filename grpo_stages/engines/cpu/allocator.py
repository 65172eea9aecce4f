"""Control over whether glibc keeps freed CPU memory for the next step, as torch's CUDA allocator does."""

import ctypes
import os
import platform

import psutil

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4  # From glibc's malloc.h.
SETTLING_STEPS = 2  # Step 1 allocates the optimizer's state, and step 2 has to find room around it.
MAX_GROWTH = 1.1


def _configure(options: dict[int, int]) -> None:
    is_users_choice = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_users_choice:
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse.

    By default it returns every large tensor to the kernel, so each step pays for the page faults again.
    """
    # Fast bins are turned off, because their small free blocks would stop large ones from merging.
    _configure({_M_MXFAST: 0, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def return_freed_memory() -> None:
    """Make glibc return every large block to the kernel as soon as it is freed.

    A rank needs this. Its gathered layers would otherwise leave holes in the heap that add up to twice the
    size of all that it holds.
    """
    _configure({_M_MMAP_THRESHOLD: 2**18})


class MemoryTrimmer:
    """Returns free heap memory to the kernel when the process has grown.

    Memory that glibc keeps becomes fragmented, so without trimming the process would grow slowly.
    """

    def __init__(self) -> None:
        self._resident: list[int] = []  # The RSS in bytes after each step since the last trim.

    def trim(self) -> None:
        """Return the free memory now, and start measuring growth again."""
        self._resident.clear()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def after_step(self) -> None:
        """Trim if the RSS exceeds `MAX_GROWTH` times its peak in the first steps after the last trim."""
        self._resident.append(psutil.Process().memory_info().rss)
        if self._resident[-1] > MAX_GROWTH * max(self._resident[:SETTLING_STEPS]):
            self.trim()
