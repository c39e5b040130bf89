"""BigQuery, opened through dbt-bigquery so that every way to log in applies."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Self

from dbt.adapters.bigquery import BigQueryColumn, BigQueryConnectionManager, BigQueryCredentials
from google.api_core.exceptions import Forbidden, NotFound
from google.cloud import bigquery

from dbt_retl import redaction
from dbt_retl.project.profile import Profile
from dbt_retl.warehouses.base import Params
from dbt_retl.warehouses.cloud import TAG, CloudWarehouse, column_types, inlined, open_through_dbt

_TYPES = {bool: "BOOL", int: "INT64", float: "FLOAT64", str: "STRING", datetime: "TIMESTAMP"}
_LABELS = {"tool": TAG}
_INSERT_BYTES = 4_000_000
"""A request holds 10 MB, and escaping can double the rows."""


def connect(profile: Profile, credentials: dict[str, Any]) -> "BigQuery":
    key = credentials.get("keyfile_json") or ""
    redaction.register(str(key.get("private_key", "") if isinstance(key, dict) else key))
    opened = open_through_dbt(profile.where, BigQueryConnectionManager, BigQueryCredentials, credentials)
    return BigQuery(profile.where, *opened)


def _type_of(value: Any) -> str:
    return next(name for kind, name in _TYPES.items() if isinstance(value, kind))


def _named(sql: str, params: Params) -> tuple[str, list[Any]]:
    """Each parameter needs a type, which a null takes from its place if written out."""
    named: list[Any] = []

    def placeholder(value: Any) -> str:
        if value is None:
            return "null"
        named.append(bigquery.ScalarQueryParameter(f"p{len(named)}", _type_of(value), value))
        return f"@{named[-1].name}"

    return inlined(sql, params, placeholder), named


class BigQuery(CloudWarehouse):
    text_type = "string"
    random = "rand()"
    collisions = ("concurrent update", "exceeded rate limits", "too many dml statements")

    def __init__(self, where: str, credentials: Any, client: Any) -> None:
        super().__init__(where)
        self._credentials = credentials
        self._client = client
        self._owns_client = True

    def branch(self) -> Self:
        # Jobs share no session, so one client serves all.
        branch = type(self)(self._where, self._credentials, self._client)
        branch._owns_client = False
        return branch

    def close(self) -> None:
        if self._owns_client:
            self._client.close()

    def _run(self, sql: str, params: Params, rows: int | None = None) -> Any:
        sql, named = _named(sql, params)
        config = bigquery.QueryJobConfig(query_parameters=named, labels=_LABELS)
        for setting in ("maximum_bytes_billed", "reservation"):
            if value := getattr(self._credentials, setting, None):
                setattr(config, setting, value)
        # Only a read is safe for the driver to run again: a write can fail after it has landed.
        retry = {} if sql.startswith("select") else {"job_retry": None}
        return self._client.query(sql, config, **retry).result(page_size=rows, **retry)

    def _fetch(self, sql: str, params: Params) -> tuple[list[str], list[tuple[Any, ...]]]:
        result = self._run(sql, params)
        rows = list(map(tuple, result))
        return [field.name for field in result.schema], rows

    def _stream(self, sql: str, params: Params, rows: int) -> Iterator[list[tuple[Any, ...]]]:
        for page in self._run(sql, params, rows).pages:
            yield list(map(tuple, page))

    def _append(self, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Never streamed, as streamed rows cannot be deleted for a while. Seldom loaded: a table takes 1,500 a day."""
        lines = "\n".join(json.dumps(dict(zip(columns, row, strict=True)), default=str) for row in rows)
        if len(lines) > _INSERT_BYTES:
            self._load(table.replace("`", ""), lines)
            return
        types = zip(columns, column_types(rows, _TYPES), strict=True)
        cells = [f"cast(json_value(line, '$.{name}') as {type})" for name, type in types]
        self._run(
            f"insert into {table} ({', '.join(columns)}) select {', '.join(cells)} "
            "from unnest(split(?, chr(10))) as line",
            (lines,),
        )

    def _load(self, table: str, lines: str) -> None:
        config = bigquery.LoadJobConfig(
            source_format="NEWLINE_DELIMITED_JSON",
            write_disposition="WRITE_APPEND",
            create_disposition="CREATE_NEVER",
            labels=_LABELS,
        )
        self._client.load_table_from_file(io.BytesIO(lines.encode()), table, job_config=config).result()

    def columns(self, database: str, schema: str, table: str) -> dict[str, str]:
        with self._translating():
            try:
                fields = self._client.get_table(bigquery.DatasetReference(database, schema).table(table)).schema
            except (NotFound, Forbidden):
                return {}
        return {field.name: BigQueryColumn.create_from_field(field).data_type for field in fields}

    def schemas_with(self, database: str, table: str) -> list[tuple[str, str]]:
        """API calls, which cost no query. A project can have thousands of datasets, so only likely names are tried."""
        with self._translating():
            names = [dataset.dataset_id for dataset in self._client.list_datasets(database)]
        likely = [name for name in names if "retl" in name.lower() or name == self._credentials.schema]
        return [(database, name) for name in likely if self.columns(database, name, table)]

    def all_rows(self, node: Mapping[str, Any]) -> str:
        config = node["config"]
        partition = config.get("partition_by")
        if not partition or not config.get("require_partition_filter") or config["materialized"] == "view":
            return super().all_rows(node)
        field = "_PARTITIONTIME" if partition.get("time_ingestion_partitioning") else self.quote(partition["field"])
        return f"(select * from {node['relation_name']} where {field} is null or {field} is not null)"

    def quote(self, identifier: str) -> str:
        return "`" + identifier.replace("\\", "\\\\").replace("`", "\\`") + "`"
