"""Keeping freed memory for the next step, as torch's CUDA allocator does and its CPU one does not."""

import ctypes
import os
import platform

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """Otherwise glibc returns every large tensor to the kernel, and each step faults its pages in afresh."""
    is_users_choice = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_users_choice:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MXFAST, 0)  # Small free pieces would keep large ones from joining.
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
