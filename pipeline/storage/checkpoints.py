"""Checkpoints, from which a training stage resumes after it was killed.

A checkpoint's name is a hash of the stage's inputs, so training restarts after any change. Checkpoints are not DVC
outputs, because DVC deletes those before it runs a stage.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from pipeline.errors import ParleyError
from pipeline.storage import layout
from pipeline.storage.checkpoint_files import get_checkpoint_directory

INTERVAL_SECONDS = 10

State = tuple[dict[str, Tensor], dict[str, Any]]
"""Tensors, and metadata that JSON can represent."""


class Checkpoint:
    def __init__(self, settings: object, input_paths: Iterable[Path]) -> None:
        """The modules of the package that this process has imported are inputs too."""
        modules = sorted(name for name in sys.modules if name.partition(".")[0] == "pipeline")
        paths = [*(Path(str(sys.modules[name].__file__)) for name in modules), *input_paths]
        key = json.dumps([settings, [layout.compute_digest(path) for path in paths]], default=str)
        self.path = get_checkpoint_directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.safetensors"
        self.last_write_time = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self.last_write_time >= INTERVAL_SECONDS

    def read(self, device: torch.device) -> State | None:
        """Return None if there is no checkpoint."""
        if not self.path.exists():
            return None
        with suppress(SafetensorError, KeyError), safe_open(self.path, "pt") as file:
            tensors, header = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
            if header["checksum"] == _compute_checksum(tensors, header["metadata"]):
                tensors = {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
                return tensors, json.loads(header["metadata"])
        raise ParleyError(f"the checkpoint {self.path} is damaged; delete it, and the stage restarts its training")

    def write(self, state: State, owner: str) -> None:
        """`owner` names the stage, for `discard_checkpoints`."""
        tensors, metadata = {name: tensor.cpu().contiguous() for name, tensor in state[0].items()}, json.dumps(state[1])
        header = {"metadata": metadata, "owner": owner, "checksum": _compute_checksum(tensors, metadata)}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = self.path.with_suffix(f".{os.getpid()}")
        try:
            with temporary_path.open("wb") as file:
                file.write(save(tensors, header))
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(self.path)
        finally:
            temporary_path.unlink(missing_ok=True)
        self.last_write_time = time.monotonic()


def _compute_checksum(tensors: dict[str, Tensor], metadata: str) -> str:
    return hashlib.sha256(save(tensors, {"metadata": metadata})).hexdigest()
