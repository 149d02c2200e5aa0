"""Devices, threads, seeds, and checks that must not synchronize with a device."""

import ctypes
import hashlib
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import ParleyError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h

_deferred_checks: ContextVar[list[Tensor] | None] = ContextVar("deferred_checks", default=None)


def configure_process(device_name: str) -> torch.device:
    """Configure this process for a stage, and return its device."""
    if platform.libc_ver()[0] == "glibc":
        # By default, malloc returns each large tensor to the kernel, and the next one causes page faults.
        for option, size in {M_MMAP_THRESHOLD: 2**25, M_TRIM_THRESHOLD: 2**29}.items():
            ctypes.CDLL(None).mallopt(option, size)
    device = select_device(device_name)
    if device.index is not None:
        torch.cuda.set_device(device)
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # recomputed log-probabilities must equal the collected ones
    return device


def select_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() and _has_cuda_kernels() else "cpu")
    device, count = torch.device(name), torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= count:
        raise ParleyError(f"device: {name} was requested, but torch finds {count} CUDA devices; use auto or cpu")
    return device


def _has_cuda_kernels() -> bool:
    """A build of torch lacks kernels for cards that are older than it supports."""
    try:
        return bool(torch.zeros(1, device="cuda").add(1))
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        return False


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return an independent seed for each `purpose`, so that training never uses an evaluation seed."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:7])


def create_generator(device: torch.device, seed: int, *purpose: str | int) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, *purpose))


@cache
def constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """`torch.tensor`, copied to `device` only once. Do not modify the result."""
    return torch.tensor(values, device=device)


def uniform(generator: torch.Generator, *shape: int) -> Tensor:
    """`torch.rand`, on the device of `generator`."""
    return torch.rand(shape, generator=generator, device=generator.device)


def call_in_float32(module: Callable[..., Any], *inputs: Tensor) -> Any:
    """For a recurrent module under autocast: its rounding errors would accumulate, and cuDNN would use float16."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        return module(*(tensor.float() for tensor in inputs))


@contextmanager
def use_single_thread() -> Iterator[None]:
    """For small tensors: torch's threads spin while they wait for each other, which is slow on a busy machine."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def defer_checks() -> Iterator[list[Tensor]]:
    """Make `is_satisfied` append its conditions to the yielded list, as a CUDA graph requires."""
    conditions: list[Tensor] = []
    token = _deferred_checks.set(conditions)
    try:
        yield conditions
    finally:
        _deferred_checks.reset(token)


def is_satisfied(condition: Tensor) -> bool:
    """Return whether all of `condition` is true. Inside `defer_checks`, record it and return True."""
    if (conditions := _deferred_checks.get()) is None:
        return bool(condition.all())
    conditions.append(condition.all())
    return True
