"""What every tool in a benchmark shares: one Postgres, one receiver, and one way of being timed."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import httpx

from integration_tests.postgres_server import PostgresServer, find_programs, free_port

HERE = Path(__file__).parent
QUIET = {"DO_NOT_TRACK": "1", "DRT_TELEMETRY": "0", "RUNTIME__DLTHUB_TELEMETRY": "false"}
TUNED = {"shared_buffers": "1GB", "work_mem": "64MB", "max_wal_size": "4GB", "fsync": "on"}


@dataclass
class Timing:
    seconds: float
    megabytes: float = 0
    cpu_seconds: float = 0


def timed(command, folder=None, env=None, code=0):
    """One whole process, from start to exit."""
    environment = {**os.environ, **QUIET, **(env or {})}
    measuring = [sys.executable, HERE / "measure.py", *command]
    done = subprocess.run(measuring, cwd=folder, env=environment, capture_output=True, text=True, check=True)
    exit_code, *timing = json.loads(done.stdout)
    if exit_code != code:
        raise SystemExit(f"{command} failed:\n{done.stderr[-3000:]}")
    return Timing(*timing)


class Rig(ExitStack):
    def __init__(self, rows, repeat, tuned=True):
        super().__init__()
        self.rows, self.repeat, self.tuned = rows, repeat, tuned
        self.server = self.enter_context(PostgresServer(**(TUNED if tuned else {"autovacuum": "off"})))
        self.credentials = self.server.credentials()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="retl-bench-")))
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [sys.executable, HERE / "receiver.py", str(port)]
        receiver = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.callback(receiver.terminate)
        receiver.stdout.readline()
        self.load("contacts", rows)

    def sql(self, sql):
        return self.server.query("postgres", sql)

    def load(self, table, rows):
        self.sql((HERE / "contacts.sql").read_text().format(table=table, rows=rows))
        self.settle()

    def settle(self):
        """So that no tool pays for the writes of the one before."""
        if self.tuned:
            self.sql("vacuum analyze")
        self.sql("checkpoint")

    def change_one_percent(self, number, table="contacts"):
        """Other rows each time, with a cursor later than all before."""
        self.sql(
            f"update {table} set score = {1000 + number}, "
            f"updated_at = timestamptz '2026-01-01' + {number} * interval '1 hour' + id * interval '1 microsecond' "
            f"where id % 100 = {number % 100}"
        )

    def received(self, rows, distinct=None, columns=12):
        tally = httpx.get(self.url, timeout=600).json()
        if (tally["rows"], tally["distinct"]) != (rows, distinct or rows) or len(tally["keys"]) != columns:
            raise SystemExit(f"expected {rows} rows of {columns} columns, and got {tally}")

    def empty_copy(self, table):
        self.sql(f"drop table if exists {table}; create table {table} (like contacts including all)")

    def copied(self, table):
        columns = "id, email, lifetime_value, updated_at, attrs, notes, score"
        [(wrong,)] = self.sql(
            f"select count(*) from (select {columns} from contacts except select {columns} from {table}) as t"
        )
        if wrong:
            raise SystemExit(f"{wrong} rows did not reach {table}")

    def copy_out(self):
        """The floor: the model as JSON, to nowhere."""
        sql = "copy (select row_to_json(c) from contacts as c) to stdout"
        return Timing(timed([find_programs() / "psql", self.dsn(), "-o", os.devnull, "-c", sql]).seconds)

    def dsn(self):
        return "postgresql://{user}:{password}@{host}:{port}/{dbname}".format(**self.credentials)
