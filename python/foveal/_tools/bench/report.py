"""Shows records as a table, and saves them as CSV."""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from foveal._tools.bench.sheet import as_text

T = TypeVar("T")
R = TypeVar("R", bound=tuple[object, ...])


def print_table(records: Sequence[Mapping[str, str]]) -> None:
    """Each key is a column, and the first holds the rows' names. A user's text is never read as markup."""
    first, *others = columns = dict.fromkeys(column for record in records for column in record)
    table = Table(first, *(Column(name, justify="right") for name in others), box=None, pad_edge=False)
    for record in records:
        table.add_row(*(record.get(column, "-") for column in columns))
    Console(width=1000, markup=False, emoji=False).print("", table)  # so wide that no cell is cut


def save_and_print(rows: Iterable[R], columns: Sequence[str], path: Path) -> list[R]:
    """Saves each row as soon as it has been measured, and then prints them all."""
    measured = []
    with csv_file(path, columns) as save:
        for row in rows:
            measured.append(row)
            save(dict(zip(columns, row, strict=True)))
        print_table([dict(zip(columns, map(_shown, row), strict=True)) for row in measured])
    return measured


def _shown(cell: object) -> str:
    return "-" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell)


def with_progress(items: Sequence[T]) -> Iterable[T]:
    """The bar is redrawn only between items, since a thread of its own would disturb the timing."""
    console = Console(stderr=True)
    return track(items, "Timing", auto_refresh=False, transient=True, console=console, disable=not console.is_terminal)


@contextmanager
def csv_file(path: Path, columns: Sequence[str]) -> Iterator[Callable[[Mapping[str, object]], None]]:
    """Yields a function that saves one record at once, so that an interrupted run keeps its results."""
    with path.open("w", newline="", encoding="utf-8", buffering=1) as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        yield lambda record: writer.writerow({name: as_text(cell) for name, cell in record.items()})
    print(f"\nWrote {path}.")
