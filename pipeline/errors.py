"""Parley's exceptions, and one-line messages for those of the system."""

import errno
import traceback

EXTRAS = {
    "pettingzoo": "pettingzoo",
    "mpe2": "pettingzoo",
    "lbforaging": "lbforaging",
    "rware": "rware",
    "minigrid": "minigrid",
    "vmas": "vmas",
    "onnxscript": "onnx",
    "ray": "ray",
}
SUBPACKAGE_EXTRAS = {"pettingzoo.sisl": "sisl", "pettingzoo.butterfly": "butterfly"}


class ParleyError(ValueError):
    """Bad input. The message is one line that names the cause, and the command prints nothing else."""


class RetryableError(RuntimeError):
    """A failure, such as the death of a worker, after which training repeats the steps since its last boundary."""


def find_extra(module: str) -> str | None:
    """Return the extra that installs `module` and its dependencies. Any `:name` after the module is ignored."""
    parts = module.partition(":")[0].split(".")
    return SUBPACKAGE_EXTRAS.get(".".join(parts[:2])) or EXTRAS.get(parts[0])


def create_import_error(error: ImportError, context: str, importer: str = "") -> ParleyError:
    """Include the command that installs the missing package, if it or the module `importer` belongs to an extra."""
    cause = error.__cause__ if isinstance(error.__cause__, ImportError) else error  # Gymnasium wraps it
    extra = find_extra(importer) or find_extra(cause.name or "")
    advice = f"; in Parley's checkout, run `make setup` or `pip install '.[{extra}]'`" if extra else ""
    return ParleyError(f"{context}: {cause}{advice}")


def describe_error(error: BaseException) -> str | None:
    """Return one line for invalid input, an unusable path, or exhausted disk or memory. Otherwise return None."""
    if isinstance(error, ParleyError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "the disk is full: free some space, and `dvc repro` resumes"
    if isinstance(error, OSError) and error.filename and error.errno != errno.ENOENT:
        return f"cannot access {error.filename!s:.200}: {error.strerror}"
    if isinstance(error, MemoryError) or any(words in str(error) for words in ("allocate memory", "out of memory")):
        return "out of memory: lower train.num_envs, team.width, or the environment's size in env.options"
    return None


def describe_worker_error(error: BaseException) -> str:
    """Return one line for any error. A worker sends only text, since an exception may not survive pickling."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return describe_error(error) or f"a worker raised {error!r:.300} in {frame.filename}, line {frame.lineno}"
