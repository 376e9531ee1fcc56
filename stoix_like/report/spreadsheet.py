"""Reads a file of other libraries' scores, as spreadsheets save it. What is unclear is refused."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from etils.epath import Path

from stoix_like.config.schema import MAX_STEPS
from stoix_like.core.errors import UsageError
from stoix_like.report import names
from stoix_like.storage import files

REQUIRED = ("method", "env", "seed", "score")
MAX_BYTES = 16 * 2**20
MAX_ROWS = 200_000
MAX_TITLE_ROWS = 100  # The header is among the first so many.
MAX_SCORE = 1e30
_MARKS = {",": ".", ";": ",", "\t": "."}  # By delimiter, the decimal mark unless numbers differ.
_OTHER = {".": ",", ",": "."}
_NUMBER = {  # By decimal mark. Thousands may be set apart by the other one, a space or a quote.
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{other} ']\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d+)?",
        re.ASCII | re.IGNORECASE,
    )
    for mark, other in _OTHER.items()
}
_TYPOGRAPHY = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})

Cells = dict[str, str]  # A row's text, by column.


class Row(NamedTuple):
    """One score of one seed."""

    number: int  # From 1, as a spreadsheet counts.
    method: str
    env: str
    seed: int
    step: int | None
    score: float


class Sheet(NamedTuple):
    """A file of scores."""

    path: Path
    content: bytes
    rows: list[Row]

    def error(self, row: Row, problem: str) -> UsageError:
        """The error for what is wrong in one of its rows."""
        return UsageError(f"{self.path}, row {row.number}: {problem}")


def read(path: Path) -> Sheet:
    """Reads the file, or raises a `UsageError` that says what is wrong and in which row."""
    with files.reraise_as(f"{path} cannot be read", UsageError), path.open("rb") as file:
        content: Any = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES // 2**20} MiB.")
    try:
        return Sheet(path, content, _rows(content.decode("utf-8-sig")))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, row {line}: it is not UTF-8. Save it as CSV UTF-8.") from error
    except UsageError as error:
        raise UsageError(f"{path}, {error}") from error


def _rows(text: str) -> list[Row]:
    delimiter, start, header = _header(text)
    table: dict[int, Cells] = {}
    for number, cells in itertools.islice(_records(text, delimiter, strict=True), start, None):
        if number > start + MAX_ROWS:
            raise UsageError(f"row {number}: a file has at most {MAX_ROWS:,} rows of scores.")
        if any(cells[len(header) :]):
            raise UsageError(
                f"row {number}: it has more cells than the header. A name or a number with"
                f" {delimiter!r} in it needs quotes."
            )
        if any(cells):
            table[number] = dict(itertools.zip_longest(header, cells, fillvalue=""))
    if not table:
        raise UsageError(f"row {start}: there are no scores under the header.")
    mark, rows = _decimal_mark(table) or _MARKS[delimiter], []
    for number, row in table.items():
        try:
            rows.append(_row(number, row, mark))
        except UsageError as error:
            raise UsageError(f"row {number}: {error}") from error
    return rows


def _records(text: str, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row's number and cells, with any run of white space as one space."""
    lines, number = io.StringIO(text, newline=""), 0
    try:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        for number, cells in enumerate(reader, 1):
            yield number, [" ".join(cell.split()) for cell in cells]
    except csv.Error as error:
        raise UsageError(f"row {number + 1}: {error}. Is a quote not closed?") from error


def _header(text: str) -> tuple[str, int, list[str]]:
    """The delimiter, number and columns of the row that names most of the required columns."""
    delimiter, number, header = max(
        (
            (delimiter, number, [cell.lower() for cell in cells])
            for delimiter in _MARKS
            for number, cells in itertools.islice(_records(text, delimiter), MAX_TITLE_ROWS)
        ),
        key=lambda x: (len(set(REQUIRED) & set(x[2])), -x[1]),
        default=(",", 1, []),
    )
    if absent := [name for name in REQUIRED if name not in header]:
        raise UsageError(
            f"row {number}: the header lacks {', '.join(absent)}. It needs the columns"
            f" {', '.join(REQUIRED)}, and may have step."
        )
    for name in (name for name in (*REQUIRED, "step") if header.count(name) > 1):
        raise UsageError(f"row {number}: the header has {name} twice.")
    return delimiter, number, header[: max(i for i, name in enumerate(header) if name) + 1]


def _decimal_mark(table: dict[int, Cells]) -> str | None:
    """The mark that the scores show to be the decimal one, as 12,5 does and 12,500 does not."""
    shown: dict[str, int] = {}
    for number, cells in table.items():
        if len(marks := _marks(cells["score"])) == 1:
            shown.setdefault(marks[0], number)
        if len(shown) > 1:
            first = min(shown.values())
            raise UsageError(
                f"row {number}: the score {cells['score']} has another decimal mark than"
                f" {table[first]['score']} in row {first}."
            )
    return next(iter(shown), None)


def _marks(text: str) -> Sequence[str]:
    """The decimal marks with which the text is a number."""
    return [mark for mark, form in _NUMBER.items() if form.fullmatch(text.translate(_TYPOGRAPHY))]


def _row(number: int, cells: Cells, mark: str) -> Row:
    for name in (name for name in REQUIRED if not cells[name]):
        raise UsageError(f"it has no {name}.")
    if _OTHER[mark] in (text := cells["score"]) and len(_marks(text)) > 1:
        readings = " or ".join(f"{x:g}" for x in sorted(_value(cells, "score", x) for x in _OTHER))
        raise UsageError(f"the score {text} could be {readings}. Save it without separators.")
    if abs(score := _value(cells, "score", mark)) > MAX_SCORE:
        raise UsageError(f"the score {text} is beyond {MAX_SCORE:g}.")
    step = _count(cells, "step", mark) if cells.get("step") else None
    method = names.tidied(cells["method"], "the method")
    return Row(number, method, cells["env"], _count(cells, "seed", mark), step, score)


def _value(cells: Cells, column: str, mark: str) -> float:
    if not (marks := _marks(text := cells[column])):
        raise UsageError(f"the {column} {text[:40]!r} is not a number.")
    mark = mark if mark in marks else marks[0]
    return float(re.sub(f"[{_OTHER[mark]} ']", "", text.translate(_TYPOGRAPHY)).replace(mark, "."))


def _count(cells: Cells, column: str, mark: str) -> int:
    if mark == "," and mark in cells[column] and len(_marks(cells[column])) > 1:
        raise UsageError(f"the comma in the {column} {cells[column]} could be a decimal one.")
    if not ((value := _value(cells, column, mark)).is_integer() and 0 <= value <= MAX_STEPS):
        raise UsageError(f"the {column} {cells[column]} is not a whole number from 0 to 1e15.")
    return int(value)
