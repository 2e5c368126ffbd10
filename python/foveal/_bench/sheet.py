"""A CSV file, as any spreadsheet may have saved it."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    place: str  # the file and the line, for messages
    cells: dict[str, str]
    decimal_comma: bool

    def count(self, column: str) -> int:
        """A positive whole number, perhaps with grouped thousands or zeros for decimals."""
        cell = self.cells[column]
        group, point = ".," if self.decimal_comma else ",."
        match = re.fullmatch(rf"(\d{{1,18}}|\d{{1,3}}(?:[{group}\s]\d{{3}})+)(?:[{point}]0*)?", cell)
        if count := match and int(re.sub(r"\D", "", match[1])):
            return count
        raise ValueError(f"{self.place}: {column} is {cell!r}; use a whole number of at least 1")


def rows(path: Path, required: list[str]) -> Iterator[Row]:
    """Those that are not blank. Columns are named in lower case, and cells have no spaces around them."""
    text = re.sub(r"\Asep=.(?=[\r\n])", "", _decode(path.read_bytes()))  # Excel's hint
    delimiter = max(",;\t", key=text.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise ValueError(f"{path} is no CSV file: {error}") from error
    columns = [name.lower() for name in lines[0][1]] if lines else []
    if missing := [name for name in required if name not in columns]:
        raise ValueError(f"{path} lacks the columns {', '.join(missing)}; its first line must name them")
    if len(lines) == 1:
        raise ValueError(f"{path} has no rows under its first line")
    for number, cells in lines[1:]:
        place = f"{path}, line {number}"
        if any(cells[len(columns) :]):
            raise ValueError(f"{place}: it has {len(cells)} cells; the first line names {len(columns)} columns")
        yield Row(place, dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False)), delimiter == ";")


def _decode(data: bytes) -> str:
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
