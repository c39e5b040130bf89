"""Groups failed records by cause: errors that differ only in the values that they quote."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from dbt_retl.warehouses.base import Row

_WORD = re.compile(r"HTTP \d{3}\b|[\w@+-]+(?:[.:][\w@+-]+)*")
# A name such as address_2 or Tier2__c is more likely a field than a value.
_VALUE = re.compile(r"[^@]*@.*|[^_]*\d[^_]*")


@dataclass
class Cause:
    status: str
    text: str | None
    records: int
    failures: list[Row]
    samples: list[Row] = field(default_factory=list)


def pattern_of(error: str, keep: Collection[str] = ()) -> str:
    def mask(word: re.Match[str]) -> str:
        kept = word[0] in keep or word[0].startswith("HTTP ") or not _VALUE.fullmatch(word[0])
        return word[0] if kept else "…"

    return _WORD.sub(mask, error)


def causes_of(failures: Sequence[Row]) -> list[Cause]:
    """From `Audit.failures`, the commonest first."""
    groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in failures:
        groups[row["status"], pattern_of(row["error"] or "")].append(row)
    causes = []
    for (status, _), rows in groups.items():
        copies = {row["error"] or "": int(row["copies"]) for row in rows}
        common = set.intersection(*(set(_WORD.findall(error)) for error in copies))
        causes.append(Cause(status, pattern_of(next(iter(copies)), common), sum(copies.values()), rows))
    return sorted(causes, key=lambda cause: -cause.records)
