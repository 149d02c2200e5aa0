"""Where checkpoints are kept, and their deletion, which does not import torch."""

import os
import time
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from pipeline.storage import layout

MAX_AGE_SECONDS = 14 * 86400


def get_checkpoint_directory() -> Path:
    """A queued experiment uses the project's directory too, because its temporary copy does not survive a kill."""
    return Path(os.environ.get("DVC_ROOT", ".")) / layout.CHECKPOINTS


def discard_checkpoints(owner: str) -> None:
    """Delete the checkpoints of `owner`, and all that are older than `MAX_AGE_SECONDS`."""
    for path in get_checkpoint_directory().glob("[0-9a-f]" * 64 + ".*"):
        with suppress(OSError, SafetensorError):
            if time.time() - path.stat().st_mtime < MAX_AGE_SECONDS:
                with safe_open(path, "numpy") as file:
                    if (file.metadata() or {}).get("owner") != owner:
                        continue
            path.unlink()
