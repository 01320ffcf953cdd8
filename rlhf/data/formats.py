"""Readers of JSON, JSONL, CSV, TSV and Parquet files. Each streams numbered rows, and guesses no cell's type."""

import csv
import functools
import gzip
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from rlhf.data.rows import (
    MAX_ROW_BYTES,
    ROW_TOO_LARGE,
    BadRow,
    CommaNumber,
    PaddedRow,
    Row,
    Rows,
    ShortRow,
    SpelledNumber,
    normalize_name,
)
from rlhf.runtime.errors import InputError

EXTENSIONS = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")


def extension(path: Path) -> str:
    """Return a file's extension in lower case, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def numbering_unit(path: Path) -> str:
    """Return what the numbers of a file's rows count: "row", or "line" for the line on which each starts."""
    return "row" if extension(path) in (".json", ".parquet") else "line"


def read_file(path: Path, header_columns: Collection[str]) -> Rows:
    """Yield the numbered rows of a data file, in the format that its extension names.

    The header of a CSV or TSV file is the first line that holds one of `header_columns`, which are normalized names.
    """
    if extension(path) not in EXTENSIONS:
        raise InputError(f"{path}: its name should end in one of {', '.join(EXTENSIONS)}. Rename or convert it.")
    try:
        if extension(path) == ".parquet":
            yield from _read_parquet(path)
        elif extension(path) in (".csv", ".tsv"):
            yield from _read_csv(path, header_columns)
        else:
            yield from _read_json(path)
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise InputError(f"{path} is not UTF-8 text, near {near!r}. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _open_text(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


# JSON and JSONL

_CHUNK_CHARS = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined by `cat` keep their byte-order marks


def _parse_float(text: str) -> float:
    if repr(number := float(text)) != text:
        number = SpelledNumber(text)
        number.text = text
    return number


_DECODER = json.JSONDecoder(parse_float=_parse_float, strict=False)


def _read_json(path: Path) -> Rows:
    """Yield (number, row) from a file that holds a JSON array, or JSON values one after another.

    The number counts rows in a `.json` file. In other files it is the line on which the row starts.
    """
    row_numbers = itertools.count(1) if numbering_unit(path) == "row" else None
    with _open_text(path) as file:
        scanner = _JsonScanner(file)
        try:
            while start := scanner.peek():
                if start != "[":
                    yield next(row_numbers) if row_numbers else scanner.line, scanner.read_value()
                    continue
                scanner.skip("[")
                while not scanner.skip("]"):
                    yield next(row_numbers) if row_numbers else scanner.line, scanner.read_value()
                    if not scanner.skip(",") and scanner.peek() != "]":
                        raise BadRow("this is not JSON: the list of rows goes on without a comma, or is never closed")
        except BadRow as error:
            raise InputError(f"{path}, line {scanner.line}: {error}") from None


class _JsonScanner:
    """A cursor over JSON text that reads the file in chunks, so that an array of any size fits in memory."""

    def __init__(self, file: IO[str]) -> None:
        self.line = 1
        self._file, self._text, self._position = file, "", 0

    def peek(self) -> str:
        """Move past white space and return the next character, or "" at the end of the file."""
        if self._text.startswith("\n{", self._position):  # the fast path, between two rows of JSONL
            self.line, self._position = self.line + 1, self._position + 1
            return "{"
        while True:
            self._move_to(_SPACE.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        """Move past `character` if it comes next, and return whether it did."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def read_value(self) -> Any:
        """Parse the next JSON value. Raises BadRow if it still fails at the end of the file, or at the size limit."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if self._read_more():
                    continue
                raise BadRow(self._describe(error)) from None
            except (ValueError, RecursionError) as error:  # an integer of thousands of digits, or deep nesting
                raise BadRow(f"this is not JSON: {error}") from None
            self._move_to(end)
            return value

    def _describe(self, error: json.JSONDecodeError) -> str:
        near = self._text[max(error.pos - 30, self._position) : error.pos + 30]
        cause = f"{error.msg.removesuffix(' at')}, near {near!r}"
        is_at_limit = len(self._text) - self._position > MAX_ROW_BYTES
        if is_at_limit and self._text.find("\n", error.pos) < 0:  # reading stopped on the line of the error
            return f"{ROW_TOO_LARGE} If it is shorter, this is not JSON: {cause}"
        return f"this is not JSON: {cause}"

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Append a chunk to the unparsed text. Returns False at the end of the file, or of a row's size limit."""
        unparsed = len(self._text) - self._position
        if chunk := self._file.read(min(max(_CHUNK_CHARS, 3 * unparsed), MAX_ROW_BYTES + 1 - unparsed)):
            self._text, self._position = self._text[self._position :] + chunk, 0
        return bool(chunk)


# CSV and TSV

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20  # a spreadsheet may have a title above its header
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_QUOTING_HINT = "A cell that starts with a double quote must end with one, and each that it holds must be doubled."


def _read_csv(path: Path, header_columns: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_ROW_BYTES)
    with _open_text(path) as file:
        rest = _bounded_lines(file, path)
        top = list(itertools.islice(rest, _HEADER_SEARCH_LINES))
        skipped, delimiter = _find_header(top, header_columns, "\t" if extension(path) == ".tsv" else ",")
        # Unless the header has a space after its delimiters, a leading space belongs to the cell.
        is_spaced = f"{delimiter} " in "".join(top[skipped : skipped + 1])
        lines = itertools.chain(top[skipped:], rest)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        line = skipped + 1
        try:
            header = [name.strip() for name in next(reader, [])]
            if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
                raise BadRow(f"two columns are called {repeated[0]!r}")
            line = skipped + reader.line_num + 1
            for cells in reader:
                if any(map(str.strip, cells)) and cells != header:
                    yield line, _row_from_cells(cells, header, delimiter)
                line = skipped + reader.line_num + 1
        except BadRow as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        except csv.Error as error:
            cause = ROW_TOO_LARGE if "field limit" in str(error) else f"{error}."
            raise InputError(f"{path}, line {line}: {cause} {_QUOTING_HINT}") from None


def _bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    """Yield a file's lines, and raise InputError at one that is over a row's size limit."""
    for number, line in enumerate(iter(functools.partial(file.readline, MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise InputError(f"{path}, line {number}: {ROW_TOO_LARGE}")
        yield line


def _find_header(lines: list[str], header_columns: Collection[str], usual_delimiter: str) -> tuple[int, str]:
    """Return the index and the delimiter of the first line that names one of `header_columns`.

    If none does, return those of the first non-blank line.
    """
    delimiters = usual_delimiter + _DELIMITERS
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(normalize_name(name) in header_columns for name in names):
                return index, delimiter
    # Fall back on the first line, so that the error about the missing column can list the columns that exist.
    index = next((index for index, line in enumerate(lines) if line.strip()), 0)
    return index, max(delimiters, key="".join(lines[index : index + 1]).count)


def _row_from_cells(cells: list[str], header: list[str], delimiter: str) -> Row:
    if any(map(str.strip, cells[len(header) :])):
        raise BadRow(
            f"the row has {len(cells)} cells and the header has {len(header)}. "
            f"Put a cell that holds {delimiter!r} in double quotes."
        )
    if delimiter == ";":
        cells = [CommaNumber(cell) if _DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells]
    row = {name: cell or None for name, cell in itertools.zip_longest(header, cells) if name}
    if len(cells) < len(header):
        row = ShortRow(row)
        row.missing = header[len(cells) :]
    return row


# Parquet and Arrow

_ARROW_BATCH_ROWS = 128  # larger batches live long enough to keep the garbage collector busy
_ARROW_BATCH_BYTES = 2**20
_PADDED_TYPE = re.compile(r"\b(arguments|args|input|parameters|input_schema): struct<")


def read_dataset(dataset: Any) -> Rows:
    """Yield the numbered rows of a `datasets.Dataset`, with the values that a Parquet file of it would give."""
    return _arrow_rows(dataset.with_format("arrow").iter(_ARROW_BATCH_ROWS))


def _read_parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from _arrow_rows(_parquet_batches(file))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def _parquet_batches(file: Any) -> Iterator[Any]:
    """Yield a Parquet file's record batches, with fewer rows in a batch where rows are large.

    The file holds a repeated cell once, but a batch holds every copy.
    """
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        fitting = _ARROW_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        yield from file.iter_batches(min(max(fitting, 1), _ARROW_BATCH_ROWS), [index])


def _arrow_rows(batches: Iterable[Any]) -> Rows:
    return enumerate(itertools.chain.from_iterable(map(_batch_as_dicts, batches)), 1)


def _batch_as_dicts(batch: Any) -> list[Row]:
    for index, column in enumerate(batch.schema):
        if column.type == "float32":  # cast directly, 0.1 would become 0.10000000149
            batch = batch.set_column(index, column.name, batch[index].cast("string").cast("float64"))
    types = {column.name: str(column.type) for column in batch.schema}
    has_maps = any("map<" in text for text in types.values())  # asking for dicts is five times slower
    rows = batch.to_pylist(maps_as_pydicts="lossy" if has_maps else None)
    if padded := [name for name, text in types.items() if _PADDED_TYPE.search(text)]:
        rows = list(map(PaddedRow, rows))
        for row in rows:
            row.padded = padded
    return rows
