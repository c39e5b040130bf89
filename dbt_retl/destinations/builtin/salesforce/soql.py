"""Reading an object: what the org says of it, and its records, in as few requests as can be."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import quote_plus, urljoin

from dbt_retl.destinations.builtin.salesforce.fields import Field
from dbt_retl.destinations.builtin.salesforce.settings import SalesforceOptions, SalesforceSettings
from dbt_retl.destinations.kit import BatchRefused, Fatal, FieldInfo, Invalid, Key, Record, Resource, Unavailable
from dbt_retl.errors import nearest
from dbt_retl.exact_json import as_text

# A URI and its headers may take 16,384 bytes, and a composite request, which counts as one, holds 5 queries:
# https://developer.salesforce.com/docs/atlas.en-us.api_rest.meta/api_rest/resources_composite_composite_post.htm
_URI_AND_TOKEN_BYTES = 15_400
_QUERIES_A_REQUEST = 5
_ESCAPES = {"\\": r"\\", "'": r"\'", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\b": r"\b", "\f": r"\f"}
_NEEDS_ESCAPE = re.compile(f"[{re.escape(''.join(_ESCAPES))}]")


def _quoted(text: str) -> str:
    return f"'{_NEEDS_ESCAPE.sub(lambda found: _ESCAPES[found[0]], text)}'"


def _encode(soql: str) -> str:
    return quote_plus(soql, safe="',()@")


class Readable(Resource[SalesforceSettings, SalesforceOptions]):
    id_key = "Id"

    @cached_property
    def described(self) -> dict[str, Any]:
        reply = self.http.get("sobjects/{}/describe", self.object, accept=[404])
        if not reply.ok:
            hint = nearest(self.object, self.destination.objects())
            raise Fatal(f"Salesforce has no object '{self.object}' that its user may see. {hint}")
        return dict(reply.json())

    @cached_property
    def fields(self) -> dict[str, Field]:
        return {one["name"]: Field(one) for one in self.described["fields"]}

    @cached_property
    def converts(self) -> bool:
        return self.described["name"] == "Lead" and "IsConverted" in self.fields

    def describe(self) -> list[FieldInfo]:
        return [field.info(self.sync.mode) for field in self.fields.values()]

    def values_for(self, field: str) -> Field:
        if field not in self.fields:
            hint = nearest(field, self.fields)
            raise Fatal(f"{self.object} has no field '{field}' that the Salesforce user may see. {hint}")
        return self.fields[field]

    def unreadable(self) -> list[str]:
        # A query gives a link in place of a file, and a mask in place of encrypted text.
        hidden = [field.name for field in self.fields.values() if field.type in ("base64", "encryptedstring")]
        return [name for name in hidden if name in self.sync.fields]

    def key(self, name: str) -> Key:
        # A name that the object lacks is for the engine to report, from `describe`.
        if not (field := self.fields.get(name)):
            return super().key(name)
        return Key(name, field.folds_case, field.unique, "new_record" if name == "Id" else "rename")

    def identity(self, key: Key, value: Any) -> str:
        return self.values_for(key.name).identity(value)

    def find(self, values: list[Any], key: str, fields: Sequence[str]) -> Iterator[tuple[Any, Record]]:
        by, wanted, unreadable = self.values_for(key), {}, set(self.unreadable()) - {key}
        for value in values:
            # One malformed value would fail the whole query.
            try:
                wanted[by.identity(value)] = by.as_key(value)
            except Invalid:
                continue
        # Only names that the org itself gave reach a query.
        names = ["Id", *(self.values_for(name).name for name in fields if name not in unreadable)]
        names += ["IsConverted"] if self.converts else []
        for owner, records in self._search(by, list(dict.fromkeys(names)), wanted).items():
            if self.converts:
                # A converted Lead is no match and no parent. Where it is a row's only one, it stops a new Lead.
                spare = records[:1] if self.object == self.sync.object else []
                records = [record for record in records if not record.fields["IsConverted"]] or spare
            yield from ((wanted[owner], record) for record in records)

    def repeated(self, by: Field) -> list[str] | None:
        where = f"{by.name} != null" + (" AND IsConverted = false" if self.converts else "")
        url = self._select([by.name], f"{where} GROUP BY {by.name} HAVING COUNT(Id) > 1 LIMIT 5")
        # Salesforce refuses to group a very large object.
        reply = self.http.get(self._on_host(url), accept=[400])
        return [as_text(row[by.name]) for row in reply.json()["records"]] if reply.ok else None

    def _select(self, names: Sequence[str], where: str) -> str:
        # Only queryAll finds archived records, such as old Tasks and Events, and it finds deleted ones too:
        # https://developer.salesforce.com/docs/atlas.en-us.api_rest.meta/api_rest/resources_queryall.htm
        archives = self.fields.keys() >= {"IsArchived", "IsDeleted"}
        path, live = ("queryAll", "IsDeleted = false AND ") if archives else ("query", "")
        soql = f"SELECT {','.join(names)} FROM {self.described['name']} WHERE {live}{where}"
        return f"{self.settings.root}/{path}?q={_encode(soql)}"

    def _on_host(self, path: str) -> str:
        return str(urljoin(self.destination.base_url(), path))

    def _search(self, by: Field, names: list[str], wanted: dict[str, Any]) -> dict[str, list[Record]]:
        found: dict[str, list[Record]] = {}
        urls = list(self._queries(by, names, wanted.values()))
        for start in range(0, len(urls), _QUERIES_A_REQUEST):
            for row in self._rows(urls[start : start + _QUERIES_A_REQUEST]):
                owner = next(iter(wanted)) if len(wanted) == 1 else by.identity(row[by.name])
                found.setdefault(owner, []).append(Record(row["Id"], {name: row.get(name) for name in names}))
        if found.keys() - wanted.keys():
            # Salesforce matched a value that it spells otherwise. Taking that for no match would make a
            # second record, so ask in ever smaller groups until it is plain whose it is.
            rest = [item for item in wanted.items() if item[0] not in found]
            found |= self._search(by, names, dict(rest[::2])) | self._search(by, names, dict(rest[1::2]))
        return {owner: records for owner, records in found.items() if owner in wanted}

    def _queries(self, by: Field, names: list[str], keys: Iterable[Any]) -> Iterator[str]:
        start = self._select(names, f"{by.name} IN (")
        # A token in the form of a JWT takes thousands of bytes.
        room = _URI_AND_TOKEN_BYTES - len(self.destination.login.token.get(self.context)) - len(start)
        literals, size = list[str](), 0
        for key in keys:
            literal = _encode(_quoted(key) if by.kind == "text" else as_text(key))
            if literals and size + len(literal) >= room:
                yield f"{start}{','.join(literals)})"
                literals, size = [], 0
            literals.append(literal)
            size += len(literal) + 1
        if literals:
            yield f"{start}{','.join(literals)})"

    def _rows(self, urls: Sequence[str]) -> Iterator[dict[str, Any]]:
        self.destination.check_quota()
        try:
            for page in self._together(urls) if urls[1:] else [self.http.get(self._on_host(urls[0])).json()]:
                yield from page["records"]
                if more := page.get("nextRecordsUrl"):
                    yield from self.http.pages(self._on_host(more), items="records", next="nextRecordsUrl")
        except BatchRefused as refusal:
            raise Fatal(
                f"Salesforce refused to search {self.object}: {refusal}. "
                "Check the sync's object and fields, and what the Salesforce user may do with them."
            ) from None

    def _together(self, urls: Sequence[str]) -> Iterator[Any]:
        parts = [{"method": "GET", "url": url, "referenceId": f"q{n}"} for n, url in enumerate(urls)]
        answers = self.http.post("composite", json={"compositeRequest": parts}, reads=True).json()["compositeResponse"]
        if len(answers) != len(urls) or any(answer["httpStatusCode"] >= 500 for answer in answers):
            raise Unavailable(f"Salesforce did not finish a search of {self.object}", maybe_applied=False)
        for answer in answers:
            if answer["httpStatusCode"] != 200:
                raise BatchRefused(as_text(answer["body"]))
            yield answer["body"]
