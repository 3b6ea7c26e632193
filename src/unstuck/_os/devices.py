"""What this process has done with GPUs, found out without calling into any of them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys

_TORCH_BACKENDS = "torch.cuda", "torch.xpu"
_DEVICE_FILES = "/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg"  # The last is WSL's.
_HAS_METAL = sys.platform == "darwin"


def is_started() -> bool:
    """Whether this process may hold a context. Open device files show those of any library."""
    backends = (getattr(sys.modules.get(name), "__dict__", {}) for name in _TORCH_BACKENDS)
    if any(names.get("_initialized") for names in backends):
        return True
    with contextlib.suppress(OSError):
        for number in os.listdir("/proc/self/fd") if sys.platform == "linux" else ():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/self/fd/{number}").startswith(_DEVICE_FILES):
                    return True
    return False


def was_started_before_fork() -> bool:
    """If so, this process lacks its parent's pinned pages, and must not call into the device."""
    checks = (getattr(sys.modules.get(name), "_is_in_bad_fork", None) for name in _TORCH_BACKENDS)
    # torch sets its flag after a mere is_available(), even on a machine without a GPU.
    return any(check and check() for check in checks) and _has_inherited(os.getpid())


@functools.cache
def _has_inherited(pid: int) -> bool:
    return is_started()


def may_read_freed_tensors() -> bool:
    """Whether a tensor's pages must be unmapped when it dies, and not reused.

    A non_blocking copy to MPS reads them later, and keeps the pages but not always the tensor. CUDA
    has staged pageable memory by the time that the call returns.
    """
    return _HAS_METAL
