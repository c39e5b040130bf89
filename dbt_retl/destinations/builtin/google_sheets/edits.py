"""Writes and deletes by row number. Sheets has no conditional write, so rows may have moved when one arrives.

The keys are read back afterwards. If they moved, the rows that were hit by mistake are put back from the whole table
as it was read before, and the batch is sent again.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import zip_longest

from dbt_retl.destinations.builtin.google_sheets.cells import Cell
from dbt_retl.destinations.builtin.google_sheets.sheet import Sheet
from dbt_retl.destinations.builtin.google_sheets.table import Table
from dbt_retl.destinations.kit import Fatal, Unavailable

_BY_HAND = "Correct the tab from the spreadsheet's version history."


def write(table: Table, cells: Mapping[str, Mapping[str, Cell]]) -> None:
    """`cells` is by key. Only a rename may hold match fields, as they hide which row was hit."""
    keys, before = table.keys(), table.grid
    written = {number: table.laid_out(cells[key]) for number, key in keys.items() if cells.get(key)}
    if not written:
        return
    table.grid = [_overlaid(row, written[n]) if n in written else row for n, row in enumerate(before)]
    _checked(
        table,
        keys,
        change=lambda: table.sheet.write({number: [row] for number, row in written.items()}),
        repair=lambda now: _restore_cells(now, before, keys, written),
    )


def delete(table: Table, gone: Collection[str]) -> None:
    keys = table.keys()
    numbers = {number for number, key in keys.items() if key in gone}
    if not numbers:
        return
    table.grid = [row for number, row in enumerate(table.grid) if number not in numbers]
    _checked(
        table, keys, change=lambda: table.sheet.delete(numbers), repair=lambda now: _restore_rows(now, table, gone)
    )


def _checked(
    table: Table, keys: Mapping[int, str], change: Callable[[], None], repair: Callable[[Table], None]
) -> None:
    """`keys` are from before the change, and `table` is as it should read afterwards."""
    sheet, meant = table.sheet, table.keys().items()
    try:
        change()
        if table.keys(afresh=True).items() >= meant:
            return
        failure = Unavailable(f"Rows of the tab '{sheet.title}' keep moving. Do not sort it during a run.")
    except Unavailable as error:
        # It may have landed all the same.
        failure = error
    now = Table(Sheet(sheet.http, sheet.spreadsheet, sheet.title), table.sync, whole=True)
    if now.header[: len(table.header)] != table.header:
        raise Fatal(f"Columns moved during a write, which may have reached the wrong ones. {_BY_HAND}")
    if not (now.keys().items() >= meant or now.keys() == keys):
        repair(now)
    raise failure


def _restore_cells(
    now: Table, before: Sequence[Sequence[Cell]], keys: Mapping[int, str], written: Mapping[int, Sequence[Cell | None]]
) -> None:
    """Gives each row that had moved into the place of a write its old cells back."""
    keys_now, counts = now.keys(), Counter(keys.values())
    surviving = set(keys_now.values())
    old_numbers = {key: number for number, key in keys.items() if counts[key] == 1}
    # No key leads to these, so their other cells must tell them apart.
    untraced = {n for n in range(1, len(before)) if keys.get(n) not in surviving or keys[n] not in old_numbers}
    restored, unknown = {}, []
    for number, sent in written.items():
        row = now.grid[number] if number < len(now.grid) else []
        if row != _overlaid(row, sent):
            # This row does not hold what was written.
            continue
        blanks = [None if cell is None else "" for cell in sent]
        other_cells = _overlaid(row, blanks)
        alike = (n for n in (number, *untraced) if n in untraced and _overlaid(before[n], blanks) == other_cells)
        if old_number := old_numbers.get(keys_now.get(number, "")) or next(alike, None):
            untraced.discard(old_number)
        elif other_cells:
            unknown.append(number + 1)
            continue
        if old_number != number:
            old = [*(before[old_number] if old_number else ()), *[""] * len(sent)]
            restored[number] = [[None if cell is None else old[at] for at, cell in enumerate(sent)]]
    if restored:
        now.sheet.write(restored, repeatable=True)
    if unknown:
        raise Fatal(f"Rows moved during a write, and rows {unknown[:10]} may hold others' values. {_BY_HAND}")


def _restore_rows(now: Table, meant: Table, gone: Collection[str]) -> None:
    """Appends the rows that were deleted in place of others."""
    surplus, lost = Counter(_identities(now)), []
    for identity, row in zip(_identities(meant), meant.grid[1:], strict=True):
        surplus[identity] -= 1
        if row and surplus[identity] < 0:
            lost.append(row)
    # If every row that was meant has gone, no other was hit.
    if lost and any(surplus[key] > 0 for key in gone):
        meant.sheet.append(lost)


def _overlaid(row: Sequence[Cell], sent: Sequence[Cell | None]) -> list[Cell]:
    """The row as it reads after a write."""
    cells = [("" if old is None else old) if new is None else new for old, new in zip_longest(row, sent)]
    while cells and cells[-1] == "":
        cells.pop()
    return cells


def _identities(table: Table) -> list[object]:
    """A row with no key goes by its texts, as a total changes with the rows above it."""
    keys, rows = table.keys(), enumerate(table.grid[1:], 1)
    return [keys.get(number) or tuple(cell for cell in row if isinstance(cell, str)) for number, row in rows]
