"""From a primary key or match value as a user types it to the text that the stored tables hold."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from dbt_retl import exact_json
from dbt_retl.store.rows import Identity
from dbt_retl.store.store import Condition, Store, marks

# Each part of a composite key doubles the spellings.
_MOST_PARTS = 8
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def key_spellings(key: str) -> list[str]:
    """Every text under which the key may be stored, the likeliest first.

    A composite key is a JSON array. A column that is only sent hashed is stored as its SHA-256.
    """
    spellings = [key, digest(key)]
    if parts := _parts(key):
        forms = [(part, digest(exact_json.as_text(part))) for part in parts]
        spellings += [exact_json.dumps(list(choice)) for choice in product(*forms)]
    return list(dict.fromkeys(spellings))


def match_condition(store: Store, values: Iterable[str], column: str = "match_value") -> Condition:
    """Whether the JSON object in the column has one of the values, in clear or hashed, in any letter case."""
    texts = {text for value in values for text in (value, *digests(value))}
    members = {exact_json.dumps(text) for text in texts} | {text for text in texts if text.lstrip("-").isdigit()}
    patterns = sorted(f":{member}{end}" for member in members for end in ",}")
    return " or ".join([_contains_in_any_case(store, column)] * len(patterns)), patterns


def _contains_in_any_case(store: Store, column: str) -> str:
    return store.warehouse.contains(f"lower({column})").replace("?", "lower(?)")


def row_condition(store: Store, value: str, identities: Sequence[Identity]) -> Condition:
    """Whether a change or a merged record has the value as its primary key, or in its match value in any letter case.

    It is tried on every row, so it has only the tests that the sync's keys call for. Lower-casing every row would
    double the scan, so `like` first picks those of the value's shape.
    """
    hashed = any(map(_may_be_hashed, identities))
    # A record's key is already trimmed and in lower case where the destination ignores case.
    keys, folded = (
        key_spellings(text) if hashed or _parts(text) else [text] for text in (value, value.strip().lower())
    )
    record_keys = list(dict.fromkeys(keys + folded))
    tests, params = [f"primary_key in ({marks(keys)})", f"record_key in ({marks(record_keys)})"], keys + record_keys
    if all(len(each.get("match", ())) == 1 and each["mode"] != "append_only" for each in identities):
        # The record's key is the match value itself, which is quicker to test than JSON.
        tests.append("(record_key like ? and lower(record_key) = lower(?))")
        return " or ".join(tests), [*params, _shape(value), value]
    has, member = store.warehouse.contains, f":{exact_json.dumps(value)}"
    tests.append(f"(match_value like ? and {_contains_in_any_case(store, 'match_value')})")
    texts = [f":{value},", f":{value}}}"] if _NUMBER.fullmatch(value) else []
    texts += sorted(digests(value)) if hashed else []
    return " or ".join(tests + [has("match_value")] * len(texts)), [*params, f"%{_shape(member)}%", member, *texts]


def _may_be_hashed(identity: Identity) -> bool:
    # State from format 1 may not say.
    forms = [*identity.get("primary_key:form", ["hashed"]), *identity.get("match:form", ["hashed"])]
    return any("hashed" in form for form in forms)


def _shape(text: str) -> str:
    """A pattern that the text meets in any letter case. Outside ASCII, a letter's other case can be longer."""
    return re.sub(r'[^0-9@.+:"%-]', "_", re.sub(r"[^\x00-\x7f]+", "%", text.replace("%", "_")))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def digests(value: str) -> set[str]:
    """What a hashed column holds of the value: as it is, or normalized first."""
    return {digest(value), digest(value.strip().lower())}


def _parts(key: str) -> list[Any]:
    try:
        parts = exact_json.loads(key)
    except (ValueError, RecursionError):
        return []
    return parts if isinstance(parts, list) and 1 < len(parts) <= _MOST_PARTS else []
