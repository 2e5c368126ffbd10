"""CSV files, as any spreadsheet may have saved them, or will open them."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that spreadsheets save
_FORMULA = r"[=+@'\s-]"  # how a cell begins that a spreadsheet would not show as it is


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]
    delimiter: str
    is_short: bool  # whether the line ends before the last column

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    def count(self, column: str) -> int:
        """A positive whole number, perhaps with grouped thousands or zeros for decimals."""
        cell = self.cells[column]
        group, point = ".," if self.delimiter == ";" else ",."
        match = re.fullmatch(rf"(\d{{1,18}}|\d{{1,3}}(?:[{group}\s]\d{{3}})+)(?:[{point}]0*)?", cell)
        if self.delimiter == "\t" and re.fullmatch(r"\d{1,3}\.000", cell):  # tabs do not tell the locale
            raise ValueError(f"{self.place}: {column} is {cell!r}, whose point may mark thousands; use digits only")
        if count := match and int(re.sub(r"\D", "", match[1])):
            return count
        raise ValueError(f"{self.place}: {column} is {cell!r}; use a whole number of at least 1")


def rows(path: Path, *layouts: Collection[str], advice: str, optional: Collection[str] = ()) -> Iterator[Row]:
    """The rows that are not blank, under a header that names all the columns of a layout. A title may precede it.

    Columns are named in lower case, and cells have no spaces around them.
    """
    text = charset_normalizer.from_bytes(path.read_bytes(), threshold=1, cp_isolation=_ENCODINGS).best()
    if text is None:
        raise ValueError(f"{path} is no CSV file in UTF-8, UTF-16 or Windows-1252; save it as CSV UTF-8")
    # The delimiter is the one that reveals the header. csv.Sniffer is misled by a title, or by a comma in a heading.
    try:
        tables = {delimiter: _lines(str(text), delimiter) for delimiter in ",;\t"}
    except csv.Error as error:
        raise ValueError(f"{path} is no CSV file: {error}") from error
    headers = [
        ([name for name in layout if name not in map(str.lower, cells)], layout, delimiter, index)
        for delimiter, lines in tables.items()
        for index, (_, cells) in enumerate(lines or [(0, [])])
        for layout in layouts
    ]
    missing, layout, delimiter, start = min(headers, key=lambda header: len(header[0]) / len(header[1]))
    if missing:
        raise ValueError(f"{path} lacks the columns {', '.join(missing)}; {advice}")
    lines = tables[delimiter]
    columns = [name.lower() for name in lines[start][1]]
    if twice := [name for name in (*layout, *optional) if columns.count(name) > 1]:
        raise ValueError(f"{path} has two columns named {twice[0]}; rename one")
    for index, (number, cells) in enumerate(lines):
        named = dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))
        row = Row(path, number, named, delimiter, len(cells) < len(columns))
        if index < start and sum(map(bool, cells)) >= len(layout):
            raise ValueError(f"{row.place}: it is a row above the header; move the header up")
        if index > start:
            if any(cells[len(columns) :]):
                header = f"line {lines[start][0]}" if start else "the first line"
                raise ValueError(f"{row.place}: it has {len(cells)} cells; {header} names {len(columns)} columns")
            yield row


def _lines(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = ((reader.line_num, [" ".join(cell.split()) for cell in cells]) for cells in reader)
    return [line for line in lines if any(line[1])]


def as_text(cell: object) -> object:
    """After an apostrophe, a spreadsheet evaluates nothing. `removeprefix("'")` undoes it."""
    return f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA, cell) else cell


def refuse_overwriting(outputs: Iterable[Path], inputs: Collection[Path], flag: str) -> None:
    for output in outputs:
        if output.exists() and any(map(output.samefile, inputs)):
            raise ValueError(f"writing {output} would overwrite an input; pass another {flag}")
