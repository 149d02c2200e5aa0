"""A user's Parquet and CSV files, as tables with the column names and types of rollouts."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
from pyarrow import csv

from pipeline.errors import ParleyError
from pipeline.storage.parquet import MANIFEST, prefix_errors, verify_parts

PLAIN_TYPES = {pa.string_view(): pa.string(), pa.large_string(): pa.string(), pa.binary_view(): pa.binary()}


class LogFragment(NamedTuple):
    """A row group of a Parquet file, or a CSV file."""

    path: Path
    fragment: ds.Fragment
    schema: pa.Schema
    columns: dict[str, list[str]]
    """For each rollout column, the file's one column, or its columns for each number."""

    def read(self, names: Collection[str], texts: Collection[str], rows: np.ndarray | None = None) -> pa.Table:
        """Return those of `names` that the file has. Strings are parsed as numbers, except in the columns `texts`."""
        selected = {name: sources for name, sources in self.columns.items() if name in names}
        projection = {source: _project_field(self.schema.field(source)) for source in chain(*selected.values())}
        scanner = ds.Scanner.from_fragment(self.fragment, schema=self.schema, columns=projection, batch_readahead=1)
        table, columns = scanner.to_table() if rows is None else scanner.take(rows), {}
        for name, sources in selected.items():
            entries = [table[source] if name in texts else _parse_numbers(table[source], source) for source in sources]
            columns[name] = entries[0] if len(entries) == 1 else _stack_columns(entries)
        return pa.table(columns)


def open_fragments(source: Path, required: list[str], optional: list[str]) -> Iterator[LogFragment]:
    """Open every file under `source`, except where a name starts with `.` or `_`. Directories may be `key=value`."""
    if (source / MANIFEST).exists():
        verify_parts(source, "rollouts")
    with prefix_errors(source):
        files = ds.dataset(source.absolute(), schema=pa.schema([])).files
    for file in files:
        path = source / Path(file).relative_to(source.absolute())
        with prefix_errors(path):
            dataset = ds.dataset([file], format=_get_format(path))
            keys = {part.partition("=")[0] for part in path.relative_to(source).parent.parts if "=" in part}
            if keys := keys - set(dataset.schema.names):  # some writers repeat the partition's keys in the file
                partitioning = ds.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
                base = source.absolute().as_posix()
                dataset = ds.dataset([file], format=dataset.format, partitioning=partitioning, partition_base_dir=base)
            columns = _match_columns(dataset.schema.names, [*required, *optional])
            if missing := [name for name in required if name not in columns]:
                raise ParleyError(f"the column {missing[0]} is missing; it has {str(dataset.schema.names)[:200]}")
            (fragment,) = dataset.get_fragments()
            pieces = fragment.split_by_row_group() if isinstance(fragment, ds.ParquetFileFragment) else [fragment]
        yield from (LogFragment(path, piece, dataset.schema, columns) for piece in pieces)


def _get_format(path: Path) -> ds.FileFormat:
    if not path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        return ds.ParquetFileFormat(page_checksum_verification=True)
    with pa.input_stream(path) as stream:
        header = stream.read(4096).lstrip().partition(b"\n")[0]
    parse_options = csv.ParseOptions(
        delimiter=chr(max(b",;\t", key=header.count)),
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
    )
    with csv.open_csv(path, parse_options=parse_options) as reader:
        # Inferred types would round large ids, and would depend on the first rows.
        types = dict.fromkeys(reader.schema.names, pa.string())
    return ds.CsvFileFormat(parse_options, convert_options=csv.ConvertOptions(column_types=types))


def _match_columns(found: list[str], expected: list[str]) -> dict[str, list[str]]:
    """Match names in any letter case. `name_0`, `name.0` or `name[0]` is the first number of `name`."""

    def normalize_name(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).casefold()

    names = {normalize_name(name): name for name in expected} | {name: name for name in expected}
    entries: dict[str, list[tuple[int, str]]] = {}
    for source in found:
        candidates = [(source, -1)]
        if match := re.fullmatch(r"(.*?)[._\[]?(\d+)\]?", source.strip()):
            candidates.append((match[1], int(match[2])))
        for prefix, index in candidates:
            if name := names.get(prefix) or names.get(normalize_name(prefix)):
                entries.setdefault(name, []).append((index, source))
                break
    columns = {}
    for name, pairs in entries.items():
        indices, sources = zip(*sorted([pair for pair in pairs if pair[0] < 0] or pairs), strict=True)
        if indices[0] > 1 or (np.diff(indices) != 1).any():
            raise ParleyError(f"{name} must be one column, or columns numbered consecutively; got {sources[:9]}")
        columns[name] = list(sources)
    return columns


def _project_field(field: pa.Field) -> ds.Expression:
    """Cast dictionary, extension and view types, which few compute functions support, to plain ones."""
    if (permutation := getattr(field.type, "permutation", None)) and permutation != sorted(permutation):
        raise ParleyError(f"the tensors of {field.name} are not in row-major order; write them from a contiguous array")
    plain = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    plain = plain.storage_type if isinstance(plain, pa.BaseExtensionType) else PLAIN_TYPES.get(plain, plain)
    return ds.field(field.name) if plain == field.type else ds.field(field.name).cast(plain)


def _parse_numbers(column: pa.ChunkedArray, name: str) -> pa.Array:
    """Convert booleans, and strings that hold a number, a boolean or a bracketed list. An empty string is null."""
    if column.type != pa.string():
        return column.cast(pa.int8()) if column.type == pa.bool_() else column
    text = pc.utf8_lower(pc.utf8_trim_whitespace(column.combine_chunks()))
    text = pc.replace_substring(pc.replace_substring(text, "true", "1"), "false", "0")
    text, is_list = pc.if_else(pc.equal(text, ""), None, text), pc.any(pc.starts_with(text, "[")).as_py()
    if is_list:
        text = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, r"[\[\],\s]+", " "))
        text = pc.if_else(pc.equal(text, ""), pa.scalar([], pa.list_(pa.string())), pc.split_pattern(text, " "))
    with suppress(pa.ArrowInvalid):
        return text.cast(pa.list_(pa.int64()) if is_list else pa.int64())
    try:
        return text.cast(pa.list_(pa.float64()) if is_list else pa.float64())
    except pa.ArrowInvalid as error:
        raise ParleyError(f"the column {name} must hold numbers, such as -1234.5: {error}") from None


def _stack_columns(entries: list[pa.Array]) -> pa.Array:
    """Return a list for each row, which is null if all of its entries are."""
    table = pa.concat_tables([pa.table({"entry": entry}) for entry in entries], promote_options="permissive")
    values = table["entry"].combine_chunks().take(np.arange(len(table)).reshape(len(entries), -1).T.ravel())
    is_null = np.asarray(values.is_null(nan_is_null=True)).reshape(-1, len(entries)).all(1)
    return pa.ListArray.from_arrays(np.arange(len(is_null) + 1) * len(entries), values, mask=pa.array(is_null))
