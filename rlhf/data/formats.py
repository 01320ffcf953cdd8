"""One reader for each kind of file. Each yields its rows with their numbers, and guesses no cell's type."""

import csv
import functools
import gzip
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from rlhf.runtime.errors import InputError

Rows = Iterator[tuple[int, Any]]

MAX_ROW_BYTES = 2**26
ROW_TOO_LARGE = "the row is over the limit of 64 MiB. Shorten or remove it."
ARROW_BATCH_ROWS = 128  # more would live long enough to keep the garbage collector busy
_ARROW_BATCH_BYTES = 2**20
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_CHUNK_CHARS = 2**20
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_PADDED_TYPE = re.compile(r"\b(arguments|args|input|parameters|input_schema): struct<")
_QUOTING = ". A cell that starts with a double quote must end with one, and each that it holds must be doubled."
_SPACE = re.compile(r"[\s\ufeff]*")


class SpelledNumber(float):
    """A JSON number that a float would write differently, such as 1.50."""

    text: str


class ShortRow(dict[str, Any]):
    """A table's row that ends early. The columns `left_off` hold None."""

    left_off: list[str]


class CommaNumber(str):
    """A cell such as 1,50 in a file that is separated by semicolons, where the comma may be a decimal point."""


class PaddedRow(dict[str, Any]):
    """An Arrow row. In the columns `padded`, each call or tool schema has nulls for the keys of all the others."""

    padded: list[str]


def _number(text: str) -> float:
    if repr(number := float(text)) != text:
        number = SpelledNumber(text)
        number.text = text
    return number


_JSON = json.JSONDecoder(parse_float=_number, strict=False)


@functools.lru_cache(1024)
def fold(column: str) -> str:
    """What is left of a column's name without its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def counts_rows(path: Path) -> bool:
    """Otherwise a row's number is its first line."""
    return kind(path) in (".json", ".parquet")


def read_file(path: Path, columns: Collection[str]) -> Rows:
    """A table's header is the first line that holds one of `columns`, which are folded."""
    if kind(path) not in READERS:
        raise InputError(f"{path}: its name should end in one of {', '.join(READERS)}. Rename or convert it.")
    try:
        yield from READERS[kind(path)](path, columns)
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise InputError(f"{path} is not UTF-8 text, near {near!r}. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _open(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


def _json(path: Path, _: Collection[str]) -> Rows:
    """Reads one array, or values that follow each other, a chunk at a time."""
    numbers = itertools.count(1) if counts_rows(path) else None
    with _open(path) as file:
        text = _JsonText(file)
        try:
            while start := text.peek():
                if start != "[":
                    yield next(numbers) if numbers else text.line, text.value()
                    continue
                text.skip("[")
                while not text.skip("]"):
                    yield next(numbers) if numbers else text.line, text.value()
                    if not text.skip(",") and text.peek() != "]":
                        raise ValueError("the list of rows goes on without a comma, or is never closed")
        except _TooLarge:
            raise InputError(f"{path}, line {text.line}: {ROW_TOO_LARGE}") from None
        except (ValueError, RecursionError) as error:
            if isinstance(error, UnicodeDecodeError):
                raise
            raise InputError(f"{path}, line {text.line}: this is not JSON: {error}") from None


class _TooLarge(Exception):
    """A row has not ended within its limit."""


class _JsonText:
    def __init__(self, file: IO[str]) -> None:
        self.line = 1
        self._file, self._text, self._at = file, "", 0

    def peek(self) -> str:
        """The next character that is not white space; nothing at the end of the file."""
        if self._text.startswith("\n{", self._at):  # between two rows of JSONL
            self.line, self._at = self.line + 1, self._at + 1
            return "{"
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _JSON.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_be_cut_off and self._read_on():
                    continue
                near = self._text[max(error.pos - 30, self._at) : error.pos + 30]
                raise ValueError(f"{error.msg.removesuffix(' at')}, near {near!r}") from None
            self._move(end)
            return value

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_on(self) -> bool:
        if (held := len(self._text) - self._at) > MAX_ROW_BYTES:
            raise _TooLarge
        if more := self._file.read(min(max(_CHUNK_CHARS, 3 * held), MAX_ROW_BYTES + 1 - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _delimited(path: Path, columns: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_ROW_BYTES)
    with _open(path) as file:
        rest = _lines(file, path)
        top = list(itertools.islice(rest, _TITLE_LINES))
        skipped, delimiter = _find_header(top, columns, "\t" if kind(path) == ".tsv" else ",")
        is_spaced = f"{delimiter} " in "".join(top[skipped : skipped + 1])  # else a leading space is the cell's own
        lines = itertools.chain(top[skipped:], rest)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        line = skipped + 1
        try:
            header = [name.strip() for name in next(reader, [])]
            if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
                raise csv.Error(f"two columns are called {repeated[0]!r}")
            line = skipped + reader.line_num + 1
            for cells in reader:
                if any(map(str.strip, cells)) and cells != header:
                    yield line, _named(cells, header, delimiter)
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise InputError(f"{path}, line {line}: {ROW_TOO_LARGE[:-1]}{_QUOTING}") from None
            hint = _QUOTING if re.search("expected after|end of data", str(error)) else ""
            raise InputError(f"{path}, line {line}: {error}{hint}") from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(functools.partial(file.readline, MAX_ROW_BYTES + 1), ""), 1):
        if len(line) > MAX_ROW_BYTES:
            raise InputError(f"{path}, line {number}: {ROW_TOO_LARGE}")
        yield line


def _find_header(lines: list[str], columns: Collection[str], usual: str) -> tuple[int, str]:
    for index, line in enumerate(lines):
        for delimiter in usual + _DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(fold(name) in columns for name in names):
                return index, delimiter
    # No line has the column. The first one then gives the message a list of what there is.
    index = next((index for index, line in enumerate(lines) if line.strip()), 0)
    return index, max(usual + _DELIMITERS, key="".join(lines[index : index + 1]).count)


def _named(cells: list[str], header: list[str], delimiter: str) -> dict[str, Any]:
    if any(map(str.strip, cells[len(header) :])):
        raise csv.Error(
            f"the row has {len(cells)} cells and the header has {len(header)}. "
            f"Put a cell that holds {delimiter!r} in double quotes."
        )
    if delimiter == ";":
        cells = [CommaNumber(cell) if _DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells]
    row = {name: cell or None for name, cell in itertools.zip_longest(header, cells) if name}
    if len(cells) < len(header):
        row = ShortRow(row)
        row.left_off = header[len(cells) :]
    return row


def _parquet(path: Path, _: Collection[str]) -> Rows:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from arrow_rows(_batches(file))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def _batches(file: Any) -> Iterator[Any]:
    """Fewer rows at a time where they are large: a file holds a repeated cell once, and a batch holds every copy."""
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        fitting = _ARROW_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        yield from file.iter_batches(min(max(fitting, 1), ARROW_BATCH_ROWS), [index])


def arrow_rows(batches: Iterable[Any]) -> Rows:
    return enumerate(itertools.chain.from_iterable(map(_python_rows, batches)), 1)


def _python_rows(batch: Any) -> list[dict[str, Any]]:
    for index, column in enumerate(batch.schema):
        if column.type == "float32":  # widened as it is, 0.1 would become 0.10000000149
            batch = batch.set_column(index, column.name, batch[index].cast("string").cast("float64"))
    types = {column.name: str(column.type) for column in batch.schema}
    has_maps = any("map<" in text for text in types.values())  # asking for dicts is five times slower
    rows = batch.to_pylist(maps_as_pydicts="lossy" if has_maps else None)
    if padded := [name for name, text in types.items() if _PADDED_TYPE.search(text)]:
        rows = list(map(PaddedRow, rows))
        for row in rows:
            row.padded = padded
    return rows


READERS: dict[str, Callable[[Path, Collection[str]], Rows]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".parquet": _parquet,
    ".csv": _delimited,
    ".tsv": _delimited,
}
