"""What is particular to Databricks. test_environments.py runs this file, with RETL_WAREHOUSE set."""

import base64
import json
import re
import unicodedata
from datetime import UTC, datetime

import pytest
import yaml

from dbt_retl.errors import WarehouseError
from dbt_retl.project.files import ProjectFiles
from dbt_retl.store.store import open_store
from dbt_retl.warehouses import connect
from integration_tests.databricks_server import CLUSTER, WAREHOUSE
from integration_tests.shop import A, B, C
from integration_tests.typed_models import WIDE

ODD = "it's \\' \\% ${java.version} ${x} \"?\" -- /* é😀\n;"
COLLISION = "[DELTA_CONCURRENT_APPEND] ConcurrentAppendException: Files were added to the root of the table."


def literal(text):
    return f"decode(unhex('{text.encode().hex()}'), 'UTF-8')"


_MANY = {f"f{number:02}": number for number in range(30)}
# A value and its JSON.
TEXTS = {
    literal(ODD): json.dumps(ODD, ensure_ascii=False),
    "'null'": '"null"',
    "'[]'": '"[]"',
    "cast(null as string)": "null",
    "'Ab ' collate utf8_lcase_rtrim": '"Ab "',
    "-9223372036854775808": "-9223372036854775808",
    "-128y": "-128",
    "cast(0 as decimal(38, 9))": "0.000000000",
    "cast(-0.000000001 as decimal(38, 9))": "-0.000000001",
    "cast(0.000001 as decimal(38, 6))": "0.000001",
    "12345678901234567890123456789.123456789": "12345678901234567890123456789.123456789",
    "cast(1000 as decimal(38, 0))": "1000",
    "0.1d + 0.2d": "0.30000000000000004",
    "1e21": "1.0E21",
    "0.1f": "0.1",
    "double('-inf')": "invalid",
    "float('nan')": "invalid",
    "true": "true",
    "cast(repeat('a', 200) as binary)": f'"{base64.b64encode(b"a" * 200).decode()}"',
    "date '0031-03-09'": '"0031-03-09"',
    "date '+10000-01-01'": "invalid",
    "timestamp_ntz '0031-03-09 08:00:00.000101'": '"0031-03-09T08:00:00.000101"',
    # The session's zone skips the first of these, and has the next two at the same local time.
    "timestamp_ntz '2031-03-09 02:30:00'": '"2031-03-09T02:30:00"',
    "timestamp '2031-11-02 08:30:00Z'": '"2031-11-02T08:30:00Z"',
    "timestamp '2031-11-02 09:30:00.5Z'": '"2031-11-02T09:30:00.5Z"',
    "timestamp '0001-01-01 00:00:00.000001Z'": '"0001-01-01T00:00:00.000001Z"',
    "timestamp '9999-12-31 23:59:59.999999Z'": '"9999-12-31T23:59:59.999999Z"',
    "timestamp '9999-12-31 23:00:00-08:00'": "invalid",
    "interval 3 days": "\"INTERVAL '3' DAY\"",
    """parse_json('{"b": [9007199254740993, null], "a": 0.10}')""": '{"a":0.1,"b":[9007199254740993,null]}',
    "cast(timestamp '2031-03-09 23:30:00.12-08:00' as variant)": '"2031-03-10 07:30:00.12+00:00"',
    "array(9007199254740993, null)": "[9007199254740993,null]",
    "cast(array() as array<string>)": "[]",
    "map('b', 2.5d, 'a\"', null)": '{"a\\"":null,"b":2.5}',
    "map(1, array(named_struct('a', date '2031-03-09')))": '{"1":[{"a":"2031-03-09"}]}',
    "map('a', array(double('nan')))": "invalid",
    f"array(named_struct('the total', {WIDE}, 'at', timestamp '2031-03-09 23:30:00-08:00', 'none', int(null)), null)": (
        f'[{{"at":"2031-03-10T07:30:00Z","none":null,"the total":{WIDE}}},null]'
    ),
    f"named_struct({', '.join(f'{name!r}, {n}' for name, n in _MANY.items())})": json.dumps(_MANY, separators=",:"),
}
EXPRESSIONS = """{% macro expressions() %}{% set found = [] %}
{% for column in dbt_retl.columns_of({'relation_name': 'raw.typed'}) %}{% do column.update(sql=column.identifier) %}
{% do found.append([dbt_retl.column_value(column).json, dbt_retl.is_not_json(column) or 'false']) %}
{% endfor %}{% do print(tojson([found, dbt_retl.snippet('compose', 'name')])) %}{% endmacro %}"""


def use(shop, path, **settings):
    profiles = yaml.safe_load((shop.folder / "profiles.yml").read_text())
    profiles["shop"]["outputs"]["prod"] |= shop.house.output(path) | settings
    shop.write("profiles.yml", profiles)


def test_each_type_has_one_exact_text_with_ansi_mode_on_and_off(shop):
    shop.sql(f"create table raw.typed as select {', '.join(f'{x} as `c``{n}`' for n, x in enumerate(TEXTS))}")
    shop.write("macros/expressions.sql", EXPRESSIONS)
    expressions, composed = json.loads(shop.dbt("-q", "run-operation", "expressions").stdout)
    cells = ", ".join(f"if({invalid}, 'invalid', coalesce({text}, 'null'))" for text, invalid in expressions)
    letters = [chr(code) for code in (*range(0x3100), *range(0xAC00, 0xD7A4, 13))]
    apart = "".join(
        parts for letter in letters if len(parts := unicodedata.normalize("NFD", letter)) > 1 and parts[0].isalpha()
    )
    names = [apart, "\u0301a \u0301", "Vi\u00ea\u0323t", "plain", ""]
    for path in (WAREHOUSE, CLUSTER):
        row = shop.house.run(f"select {cells} from raw.typed", path).columns
        assert dict(zip(TEXTS, (cell[0].as_py() for cell in row), strict=True)) == TEXTS
        given = shop.house.run(
            f"select {composed} from explode(array({', '.join(map(literal, names))})) as t (name)", path
        )
        assert [list(name) for name in given[0].to_pylist()] == [list(unicodedata.normalize("NFC", x)) for x in names]


def test_the_runner_passes_any_text_and_reads_in_pages(shop):
    shop.sql("create table raw.log (seq bigint, flag boolean, error text, unused text, at timestamp)")
    moment = datetime(2031, 11, 2, 9, 30, 0, 101, UTC)
    errors = ["", None, ODD, "'" * 9000]
    rows = [(seq, bool(seq % 2), errors[seq % 4], None, moment if seq else None) for seq in range(1300)]
    shop.dbt("parse")
    with connect(ProjectFiles(shop.folder).profile) as warehouse:
        warehouse.append("raw.log", ("seq", "flag", "error", "unused", "at"), rows)
        assert len(shop.house.take()) == 2
        pages = list(warehouse.stream("select * from raw.log order by seq", (), 500))
        assert [row for page in pages for row in page] == rows
        assert [len(page) for page in pages] == [500, 500, 300]
        assert max(size for _, size in shop.house.fetches) <= 8_000_000

        sql = f"select count(*) from raw.log where error = ? and at = ? and seq in ({', '.join('?' * 400)})"
        assert warehouse.fetch(sql, (ODD, moment, *range(400)))[1] == [(100,)]
        for sql in ("select cast(email as int) from raw.contacts", f"select '{A[1]}' from a b c"):
            with pytest.raises(WarehouseError, match=r"CAST_INVALID_INPUT|PARSE_SYNTAX_ERROR") as caught:
                warehouse.fetch(sql)
            assert "@example.com" not in str(caught.value)
        assert warehouse.columns("spark_catalog", "raw", "missing") == {}
        assert warehouse.schemas_with("spark_catalog", "log") == [("spark_catalog", "raw")]
        assert warehouse.schemas_with("spark_catalog", "l_g") == []


def test_on_a_cluster_collisions_are_repeated_and_files_are_compacted(shop, receiver):
    refused = set()

    def collide_once(sql):
        write = re.match(r"delete from \S+_retl_(builds|leases)", sql)
        if write and write[1] not in refused:
            refused.add(write[1])
            return COLLISION

    use(shop, CLUSTER, query_tags='{"team": "a,b"}')
    shop.house.refuse = collide_once
    shop.sync(fields={"plan": "plan", "odd": {"value": ODD}})
    shop.dbt("build")
    planned = len(shop.house.queries)
    shop.run()
    assert receiver.records() == [{"email": email, "odd": ODD, "plan": plan} for _, email, plan in (A, B, C)]
    assert refused == {"builds", "leases"}
    assert shop.audit("*", "_retl_leases") == shop.audit("*", "_retl_builds", "status = 'started'") == []
    assert {settings["QUERY_TAGS"] for _, settings in shop.house.queries[planned:]} == {r"team:a\,b,tool:dbt_retl"}

    use(shop, WAREHOUSE)
    shop.house.take()
    shop.age(48)
    assert shop.deliver((1, A[1], "pro"), B, C)[3:] == [("update", A[1])]
    upkeep = [sql.split()[0] for sql in shop.house.take() if re.match(r"(reorg|optimize|vacuum).*plan_changes", sql)]
    assert upkeep == ["reorg", "optimize", "vacuum"]
    assert not [name for _, name, _ in shop.house.relations() if "scratch" in name]


def test_no_collation_reaches_the_state(shop, receiver):
    shop.sql("create schema shop_retl default collation utf8_lcase")
    shop.sql("drop table raw.contacts")
    shop.sql("create table raw.contacts (id bigint, email char(20), plan string collate utf8_lcase)")
    shop.configure(models={"shop": {"+materialized": "view"}})
    assert shop.deliver(A, B, C) == [("insert", row[1]) for row in (A, B, C)], "a key leaves its padding out"
    assert shop.deliver((1, A[1], "FREE"), B, C) == [("update", A[1])]
    assert shop.audit("status", "retl_records") == shop.audit("status", "retl_changelog")[1:] == [("succeeded",)] * 3


def test_dropped_tables_are_noticed_and_the_audit_stays_views(shop, receiver):
    shop.configure(models={"+materialized": "table"})
    assert len(shop.deliver()) == 3
    assert shop.audit("status", "retl_runs") == [("succeeded",)]
    for schema, name, is_table in shop.house.relations():
        if schema == "shop_retl":
            shop.sql(f"drop {'table' if is_table else 'view'} shop_retl.{name}")
    assert shop.deliver(code=1) == []
    assert shop.audit("status", "retl_runs") == [("held",)]


def test_the_stand_in_refuses_the_deletes_that_delta_does(shop):
    """So the other scenarios show that the runner's deletes are within those limits."""
    shop.build()
    with open_store(ProjectFiles(shop.folder)) as store:
        inner = "select id from raw.contacts"
        for where in (f"id in ({inner} where id in ({inner}))", f"id = 3 or id not in ({inner})"):
            with pytest.raises(WarehouseError, match="not supported"):
                store.warehouse.execute(f"delete from raw.contacts where {where}")
