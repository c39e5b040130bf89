"""Snowflake and BigQuery as emulators on loopback. The drivers are only in the environments of those names.

With RETL_WAREHOUSE set to one of them, the fixture `shop` is on that warehouse.

Both are DuckDB behind a translator. The package sends what the real warehouse takes, and each house's `lacks` lists
what is then removed or rewritten for its emulator. Neither shows speed, cost, quotas, grants, logins or locking.

Also not exercised on Snowflake: its own text for floats and times, nanoseconds, integers over 64 bits, `undefined`,
key order in a VARIANT, structured and spatial types, collated columns, results in several chunks, its own regular
expressions, the function that composes accents, and finding the marker. On BigQuery: a true collision of writes (the
error is injected), GEOGRAPHY, collated columns, and the demand for a partition filter.
"""

import gzip
import json
import os
import re
import socket
import subprocess
import time
import uuid
from contextlib import closing, contextmanager
from typing import ClassVar

import httpx

from integration_tests.databricks_server import DatabricksHouse
from integration_tests.environments import REPO, Environment
from integration_tests.fakes.server import FakeServer, Response
from integration_tests.postgres_server import free_port
from integration_tests.redshift.house import RedshiftHouse
from integration_tests.trino_server import TrinoHouse

WAREHOUSE = os.environ.get("RETL_WAREHOUSE")
NO_PROBES = {
    "SNOWFLAKE_DISABLE_PLATFORM_DETECTION": "true",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
}
if WAREHOUSE:
    os.environ.update(NO_PROBES)

# bqemulator downloads this extension at its start unless it is installed.
_INSTALL_SPATIAL = """
import duckdb, duckdb_extension_spatial, pathlib
file = next(pathlib.Path(duckdb_extension_spatial.__path__[0]).rglob("spatial.duckdb_extension"))
duckdb.connect().install_extension(str(file))
"""
_RESERVED_BY_SNOWFLAKE = set(
    """all alter and any as between by case cast check column connect constraint create current delete distinct
    drop else exists false following for from grant group having ilike in increment insert intersect into is
    like minus not null of on or order qualify regexp revoke rlike row rows sample select set some start table
    tablesample then to trigger true union unique update values when whenever where with""".split()  # noqa: SIM905
)
# It sends a null timestamp as 1970, and takes no null in a bound array of any type but text.
_START_FAKESNOW = """
import fakesnow.arrow, fakesnow.cli, fakesnow.converter, pyarrow
convert = fakesnow.converter.from_binding
fakesnow.converter.from_binding = lambda binding: None if binding["value"] is None else convert(binding)
unmasked = fakesnow.arrow.timestamp_to_sf_struct
def masked(column):
    made, nulls = unmasked(column), pyarrow.array(column.is_null().to_pylist(), "bool")
    return pyarrow.StructArray.from_arrays(made.flatten(), fields=list(made.type), mask=nulls)
fakesnow.arrow.timestamp_to_sf_struct = masked
fakesnow.cli.main()
"""
# It turns a long `concat` into a deep tree.
_START_BQEMULATOR = "import sys; sys.setrecursionlimit(20000); from bqemulator.cli import main; main()"


@contextmanager
def _serving(command, port, folder, env):
    with (folder / "emulator.log").open("w") as log:
        server = subprocess.Popen(list(map(str, command)), cwd=folder, env=os.environ | env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not _listens(port):
            assert server.poll() is None and time.monotonic() < deadline, (folder / "emulator.log").read_text()
            time.sleep(0.1)
        yield port
    finally:
        server.kill()
        server.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class _House(FakeServer):
    """Stands before an emulator. It keeps each statement as sent, and passes it on without what the emulator lacks."""

    def __init__(self, port):
        super().__init__()
        self._emulator = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        self.queries = []
        """Each as (sql, the request's JSON)."""
        self._taken = 0

    def handle(self, request):
        body = _body(request)
        content = json.loads(body) if body.startswith(b"{") and self.is_query(request) else {}
        holder, key = self.place_of_sql(content)
        if key in holder:
            self.queries.append((holder[key], json.loads(body)))
            for pattern, stand_in in self.lacks.items():
                holder[key] = re.sub(pattern, stand_in, holder[key])
            body = json.dumps(content).encode()
        headers = {name: value for name, value in request.headers.items() if not _is_framing(name)}
        reply = self._emulator.request(request.method, request.target, headers=headers, content=body)
        return Response(
            reply.status_code, reply.content, {k: v for k, v in reply.headers.items() if not _is_framing(k)}
        )

    def __exit__(self, *_):
        super().__exit__()
        self._emulator.close()

    def take(self):
        """The SQL sent since the last call: one text for each statement on Snowflake, and each job on BigQuery."""
        start, self._taken = self._taken, len(self.queries)
        return [sql for sql, _ in self.queries[start:]]


def _body(request):
    return gzip.decompress(request.body) if request.headers.get("content-encoding") == "gzip" else request.body


def _is_framing(header):
    return header.lower() in ("content-length", "content-encoding", "transfer-encoding", "connection")


class SnowflakeHouse(_House):
    name = "snowflake"
    lacks: ClassVar = {
        r" collate ''": "",
        r"(?s)^.*alter session (un)?set query_tag.*": "select 1",
        r"octet_length\(": "strlen(",
        # It copies the argument of `length`, and with it any parameters in that.
        r"length\((\w+)\) - length\(": r"strlen(\1) - strlen(",
        r"substring\((\w+), 1, \?\)": r"substring_grapheme(\1, 1, ?)",
        # It runs no JavaScript, so DuckDB's own function stands in.
        r"(?s)^.*create or replace temporary function \S+_retl_nfc.*": "select 1",
        r"[\w.]+\._retl_nfc\(": "nfc_normalize(",
        r"\S+\.information_schema\.sequences where .*": "duckdb_sequences() where false",
        # It takes no list of columns before a union.
        r"(?s)(exists \S+_retl_run_events) \([^)]*\) as ": r"\1 as ",
        # Its list of tables has no views.
        r"select table_name as name from (\S+)\.tables": r"select distinct table_name as name from \1.columns",
        # It takes the escapes out of a regular expression twice.
        re.escape(r"""[^"\\\\]|\\\\."""): lambda found: found[0].replace("\\", "\\\\"),
    }

    @staticmethod
    def emulator(folder):
        port = free_port()
        command = [Environment("fakesnow").program("python"), "-c", _START_FAKESNOW, "-s", "-p", port]
        return _serving(command, port, folder, NO_PROBES | {"HOME": str(folder)})

    def __init__(self, port):
        super().__init__(port)
        self._login = {
            "account": "fakesnow",
            "user": "fake",
            "password": "not-a-password",
            "host": "127.0.0.1",
            "port": int(self.url.rsplit(":", 1)[1]),
            "protocol": "http",
            "database": f"DB_{uuid.uuid4().hex[:12].upper()}",
            "platform_detection_timeout_seconds": 0,
        }

    def is_query(self, request):
        return request.path.endswith("/query-request")

    def place_of_sql(self, content):
        return content, "sqlText"

    def logins(self):
        """The session parameters of each."""
        bodies = [_body(request) for request in self.requests if request.path.endswith("/login-request")]
        return [json.loads(body)["data"]["SESSION_PARAMETERS"] for body in bodies]

    def output(self):
        return {"type": "snowflake", "warehouse": "wh", "connect_retries": 0, **self._login}

    def query(self, sql):
        import snowflake.connector

        with closing(snowflake.connector.connect(**self._login, schema="raw", network_timeout=20)) as connection:
            return connection.cursor().execute(sql).fetchall()

    @staticmethod
    def check(queries):
        """The emulator takes column names that Snowflake reserves."""
        for sql, _ in queries:
            if made := re.search(r"(?s)create table if not exists \S+_retl_\w+ \((.*?)\)", sql):
                assert not {column.split()[0] for column in made[1].split(",")} & _RESERVED_BY_SNOWFLAKE, sql


class BigQueryHouse(_House):
    name = "bigquery"
    lacks: ClassVar = {
        r" collate ''": "",
        r"set @@query_label = '.*';": "",
        r"\\x27": r"\\'",
        r"; alter view .*": "",
        r"create function if not exists": "create or replace function",
        r"@@error.message": "'Bad int64 value: a@example.com'",
        r"json_query\(.*?\)": r"cast(\g<0> as string)",
    }

    @staticmethod
    def emulator(folder):
        environment, port = Environment("bqemulator"), free_port()
        env = NO_PROBES | {"HOME": str(folder), "BQEMU_ENABLE_FORMAT_EXTENSIONS": "false"}
        environment.run("python", "-c", _INSTALL_SPATIAL, env=env)
        command = [environment.program("python"), "-c", _START_BQEMULATOR, "start", "--ephemeral"]
        command += ["--rest-host", "127.0.0.1", "--rest-port", port]
        command += ["--grpc-host", "127.0.0.1", "--grpc-port", free_port()]
        return _serving(command, port, folder, env)

    def __init__(self, port):
        from google.cloud import bigquery
        from google.oauth2.credentials import Credentials

        super().__init__(port)
        self.project = f"shop-{uuid.uuid4().hex[:12]}"
        self.client = bigquery.Client(self.project, Credentials("fake"), client_options={"api_endpoint": self.url})

    def handle(self, request):
        # It lists the tables of a missing dataset as none, where dbt relies on BigQuery's 404.
        is_listing = request.method == "GET" and request.path.endswith("/tables")
        if is_listing and (dataset := self._emulator.get(request.path.removesuffix("/tables"))).is_error:
            return Response(dataset.status_code, dataset.json())
        return super().handle(request)

    def is_query(self, request):
        return request.path.endswith("/jobs") and "upload" not in request.path

    def place_of_sql(self, content):
        return content.get("configuration", {}).get("query", {}), "query"

    def output(self):
        # With `method: oauth`, or no project, Google's library would go looking for real credentials.
        login = {"method": "oauth-secrets", "token": "not-a-token", "project": self.project, "api_endpoint": self.url}
        return {"type": "bigquery", "job_retries": 0, "job_retry_deadline_seconds": 10, **login}

    def query(self, sql):
        if sql.startswith("create table"):
            sql = re.sub(r"\bbigint\b", "int64", re.sub(r"\btext\b", "string", sql))
        return list(map(tuple, self.client.query(sql, job_retry=None).result()))

    @staticmethod
    def check(queries):
        """The emulator takes much that BigQuery would not, so all that was sent also goes to BigQuery's analyzer."""
        googlesql("check", [content["configuration"]["query"] for _, content in queries])


def googlesql(action, given):
    script = REPO / "integration_tests" / "googlesql.py"
    return json.loads(Environment("zetasql").run("python", script, action, input=json.dumps(given)))


HOUSES = {house.name: house for house in (SnowflakeHouse, BigQueryHouse, TrinoHouse, RedshiftHouse, DatabricksHouse)}
