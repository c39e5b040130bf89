"""A real dbt project in a temporary folder, and the means to drive it."""

from contextlib import closing
from pathlib import Path

import duckdb
import yaml

from integration_tests.processes import Process

REPO = Path(__file__).parent.parent
A, B, C = (1, "a@example.com", "free"), (2, "b@example.com", "free"), (3, "c@example.com", "pro")
BLOCK = {
    "destination": "api",
    "object": "contacts",
    "primary_key": "id",
    "match": "email",
    "fields": ["plan"],
}
TIMES = {
    "builds": "recorded_at",
    "plan_events": "planned_at recorded_at",
    "plan_changes": "tried_at",
    "run_events": "recorded_at started_at finished_at merged_at trimmed_at",
    "run_outcomes": "recorded_at tried_at",
    "merged_records": "updated_at tried_at",
    "observed": "recorded_at",
    "notes": "noted_at",
}


def ageing_sql(hours):
    def moved(column):
        return f"{column} = {column} - interval '{hours * 60:.0f}' minute"

    updates = (f"_retl_{table} set {', '.join(map(moved, columns.split()))}" for table, columns in TIMES.items())
    return "; ".join(f"update shop_retl.{update} where true" for update in updates)


def people(count, plan="free"):
    return [(number, f"user{number}@example.com", plan) for number in range(1, count + 1)]


def literal(value):
    return "null" if value is None else "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


class PostgresHouse:
    name = "postgres"

    def __init__(self, server):
        self.server = server
        self.database = server.new_database()

    def output(self):
        return {"type": "postgres", **self.server.credentials(self.database)}

    def query(self, sql):
        return self.server.query(self.database, sql)


class DuckDBHouse:
    name = "duckdb"

    def __init__(self, folder):
        self.path = folder / "warehouse.duckdb"

    def output(self):
        return {"type": "duckdb", "path": str(self.path)}

    def query(self, sql):
        with closing(duckdb.connect(str(self.path))) as connection:
            return connection.execute(sql).fetchall()


class Shop:
    """The model `contacts` selects all of `raw.contacts(id, email, plan)`. The audit is in `shop_retl`."""

    def __init__(self, folder, house, receiver):
        self.folder, self.house, self.receiver = folder, house, receiver
        self.env = {}
        self.configure()
        self.write("packages.yml", {"packages": [{"local": str(REPO)}]})
        # What `dbt deps` does for a local package, without the folders that dbt has no use for.
        package = folder / "dbt_packages" / "dbt_retl"
        package.mkdir(parents=True)
        for name in ("dbt_project.yml", "macros", "models"):
            (package / name).symlink_to(REPO / name)
        outputs = {
            name: {**house.output(), "schema": schema, "threads": 1}
            for name, schema in (("prod", "shop"), ("dev", "dev"))
        }
        self.write("profiles.yml", {"shop": {"target": "prod", "outputs": outputs}})
        self.write("models/contacts.sql", "select * from raw.contacts")
        self.destination()
        self.sync()
        self.sql("create schema if not exists raw")
        self.rows(A, B, C)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else yaml.safe_dump(content, sort_keys=False))

    def configure(self, **settings):
        """Writes dbt_project.yml."""
        base = {"name": "shop", "profile": "shop", "models": {"shop": {"+materialized": "table"}}}
        self.write("dbt_project.yml", base | {key.replace("_", "-"): value for key, value in settings.items()})

    def destination(self, type="http", more=None, **settings):
        """Writes retl.yml with the destination `api`. `more` is merged in at the top."""
        defaults = {"base_url": self.receiver.url, "retry_for": 0.3} if type == "http" else {}
        api = {"type": type, "targets": {"prod": defaults | settings}}
        self.write("retl.yml", {"destinations": {"api": api}} | (more or {}))

    def sync(self, model="contacts", *, tests=None, blocks=None, **block):
        """Writes a model's properties. Keys override BLOCK, and None removes one."""
        retl = blocks or {key: value for key, value in (BLOCK | block).items() if value is not None}
        columns = [{"name": column, "data_tests": checks} for column, checks in (tests or {}).items()]
        self.write(
            f"models/{model}.yml",
            {"models": [{"name": model, "config": {"meta": {"retl": retl}}, "columns": columns}]},
        )

    def rows(self, *rows):
        self.sql("create table if not exists raw.contacts (id bigint, email text, plan text)")
        self.sql("delete from raw.contacts where true")
        if rows:
            values = ", ".join(f"({', '.join(map(literal, row))})" for row in rows)
            self.sql(f"insert into raw.contacts (id, email, plan) values {values}")

    def sql(self, sql):
        return self.house.query(sql)

    def audit(self, columns, relation, where="true"):
        return sorted(self.sql(f"select {columns} from shop_retl.{relation} where {where}"), key=str)

    def newest_plan(self, columns="status, reason", sync="contacts"):
        sql = f"select {columns} from shop_retl.retl_plans where sync_name = '{sync}' order by planned_at desc limit 1"
        return self.sql(sql)[0]

    def age(self, hours):
        """Makes all that is stored so much older."""
        for statement in ageing_sql(hours).split("; "):
            self.sql(statement)

    def stored(self):
        """Every row of the package's private tables."""
        return {table: self.audit("*", f"_retl_{table}") for table in TIMES}

    def start(self, program, *args, env=None):
        return Process(program, args, self.folder, self.env | (env or {}))

    def dbt(self, *args, code=0, env=None):
        return self.start("dbt", *args, env=env).wait(code)

    def retl(self, *args, code=0, env=None):
        return self.start("dbt-retl", *args, env=env).wait(code)

    def build(self, *args, code=0, env=None):
        """Unlike `dbt("build")`, a plain one makes the audit's views only once, as that takes half its time."""
        if not args and (self.folder / "target" / "run_results.json").exists():
            args = ("--exclude", "package:dbt_retl")
        return self.dbt("build", *args, code=code, env=env)

    def run(self, *args, code=0, env=None):
        return self.retl("run", *args, code=code, env=env)

    def deliver(self, *rows, code=0):
        """Sets the rows if any are given, builds, runs, and returns what the receiver got."""
        if rows:
            self.rows(*rows)
        self.build()
        self.run(code=code)
        return self.receiver.sent()
