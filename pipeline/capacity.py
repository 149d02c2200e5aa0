"""Rejects a run that would exceed the free memory or disk space, before it starts."""

import shutil
import sys
from pathlib import Path

import psutil
import torch

from pipeline.errors import ParleyError

CGROUPS = Path("/sys/fs/cgroup")
OUTPUT_COPIES = 2  # one is in DVC's cache
PAIR_BYTES = 64  # that one step takes for each pair of agents


def require_memory(byte_count: float, device: torch.device, keys: str) -> None:
    _require_bytes(byte_count, measure_free_memory(device), "memory", keys)


def require_disk(byte_count: float, keys: str) -> None:
    _require_bytes(OUTPUT_COPIES * byte_count, shutil.disk_usage(".").free, "disk", keys)


def measure_free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free = [psutil.virtual_memory().available]
    if sys.platform == "linux":  # a container, a batch job or `ulimit` may allow less than the machine has
        process = psutil.Process()
        used = process.memory_info()
        for resource, usage in [(psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)]:
            free += [limit - usage for limit in process.rlimit(resource)[:1] if limit != psutil.RLIM_INFINITY]
        free += [limit - used.rss for limit in _read_cgroup_limits()]
    return max(0, min(free))


def _read_cgroup_limits() -> list[int]:
    """Return the memory limits of this process's cgroup and its ancestors, in cgroup v2 and v1."""
    files = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for level in (group, *group.parents):
            files += [CGROUPS / level / "memory.max", CGROUPS / "memory" / level / "memory.limit_in_bytes"]
    return [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]


def _require_bytes(required: float, free: float, resource: str, keys: str) -> None:
    if required > free:
        sizes = [f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.2f} MB" for count in (required, free)]
        raise ParleyError(f"this needs about {sizes[0]} of {resource}, and {sizes[1]} is free: lower {keys}")
