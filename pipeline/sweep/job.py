"""`python -m pipeline.sweep.job CACHE LOCKS` is `dvc repro` in one experiment's checkout."""

import hashlib
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from dvc.exceptions import DvcException
from dvc.repo import Repo
from filelock import FileLock


def reproduce_experiment(cache_directory: str, lock_directory: str) -> None:
    """Jobs share DVC's run cache. Of two that reach the same stage, the second waits and then restores its outputs."""

    def reproduce_stage(stage: Any, **options: Any) -> Any:
        if stage.always_changed:
            return stage.reproduce(**options)
        inputs = [stage.addressing, [dependency.get_hash().value for dependency in stage.deps]]
        key = hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()
        with FileLock(Path(lock_directory) / key):
            return stage.reproduce(**options)

    with Repo(".", config={"core": {"no_scm": True}, "cache": {"dir": cache_directory}}) as repo:
        # `dvc exp apply` fails unless dvc.lock has the outputs of every stage.
        stages = repo.reproduce(repro_fn=reproduce_stage)
        # By default, DVC parses and rewrites the whole of dvc.lock after each stage.
        dvcfile = stages[-1].dvcfile
        dvcfile.dump_stages([stage for stage in stages if stage.path == dvcfile.path], update_pipeline=False)


def exit_with_parent() -> None:
    """The scheduler holds the other end of stdin until it exits. A stage, in turn, exits with this process."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        reproduce_experiment(*sys.argv[1:])
    except DvcException as error:
        sys.exit(" ".join(f"\n{error}: {error.__cause__ or ''}".split()).removesuffix(":"))
