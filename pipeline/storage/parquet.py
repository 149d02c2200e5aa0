"""Directories of versioned Parquet parts. A part holds whole episodes, in order, and fits in memory."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import ParleyError
from pipeline.storage import layout

VERSION = 2
KEYS = ["episode", "step", "agent"]
MANIFEST = "_manifest.json"  # Parquet readers skip names that start with an underscore


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Convert an error in reading or decoding to a `ParleyError` that starts with `path`."""
    try:
        yield
    except ParleyError as error:
        raise ParleyError(f"{path}: {error}") from None
    except MemoryError:
        raise
    except (OSError, UnicodeError, json.JSONDecodeError, pa.ArrowException) as error:
        cause = str(error).partition("\n")[0].rpartition("': ")[2]  # Arrow repeats the quoted path before the cause
        raise ParleyError(f"{path} cannot be read: {cause[:300]}") from None


def write_parts(parts: Iterable[tuple[pa.Table, dict[str, Any]]], directory: Path, kind: str) -> None:
    """Write each table with its header, and then a manifest of their checksums."""
    directory.mkdir(exist_ok=True)
    identity, names = {"format": f"parley.{kind}", "version": VERSION}, []
    for index, (table, header) in enumerate(parts):
        names.append(f"part-{index:05}.parquet")
        # Dictionary encoding shrinks pixels and text. For floats it only doubles the time to write and to read.
        leaves = [
            pa.field(f"{field.name}.list.element", field.type.value_type) if pa.types.is_list(field.type) else field
            for field in table.schema
        ]
        pq.write_table(
            table.replace_schema_metadata({"parley": json.dumps(identity | header)}),
            directory / names[-1],
            compression="zstd",
            use_dictionary=[leaf.name for leaf in leaves if not pa.types.is_floating(leaf.type)],
            write_statistics=KEYS,
            write_page_checksum=True,
        )
    manifest = identity | {"checksums": layout.compute_checksums(directory, names)}
    (directory / MANIFEST).write_bytes(json.dumps(manifest, indent=2).encode() + b"\n")


def list_parts(directory: Path) -> list[Path]:
    return sorted(directory.glob("[!._]*.parquet"), key=lambda path: (len(path.name), path.name))


def verify_parts(directory: Path, kind: str) -> list[Path]:
    """Return the parts of a complete `directory`, after checking them against the manifest that version 2 has."""
    parts, manifest = list_parts(directory), directory / MANIFEST
    if manifest.exists() or any(read_header(part, kind)["version"] > 1 for part in parts):
        checksums: Any = layout.read_versioned(manifest, kind, VERSION)[1].get("checksums")
        layout.verify_checksums(directory, checksums)
        if extra := [part for part in parts if part.name not in checksums]:
            raise ParleyError(f"{extra[0]} is not one of the {len(checksums)} parts in {manifest}; move or delete it")
    if not parts:
        raise ParleyError(f"{directory} holds no Parquet files: run the stage that writes it, or `dvc repro`")
    return parts


def read_header(part: Path, kind: str) -> dict[str, Any]:
    with prefix_errors(part):
        header = json.loads((pq.read_schema(part).metadata or {}).get(b"parley", "{}"))
    version, header = layout.parse_header(header, part, kind, VERSION)
    return header | {"version": version}


def read_table(part: Path, columns: Collection[str] | None = None) -> pa.Table:
    """Read all columns, or those of `columns` that the part has."""
    with prefix_errors(part), pq.ParquetFile(part, page_checksum_verification=True) as file:
        return file.read([name for name in file.schema_arrow.names if columns is None or name in columns])


def measure_episode_bytes(part: Path) -> float:
    """Return the mean size of an episode of `part` on disk, without the footer."""
    episode_count = len(read_table(part, ["episode"])["episode"].unique())
    return (part.stat().st_size - pq.read_metadata(part).serialized_size) / episode_count
