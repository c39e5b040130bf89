import csv
import gzip
import io
import json
import uuid
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import duckdb
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dbt_retl.destinations.builtin.file import File
from dbt_retl.destinations.contract import SyncInfo
from dbt_retl.errors import ConfigError
from dbt_retl.testing.conformance import AWKWARD, Conformance, Rig
from dbt_retl.testing.driver import Driver


def driver(
    path, object="contacts.csv", mode="full_refresh", options=None, fields=("email", "plan"), match_only=(), **more
):
    kinds = fields if isinstance(fields, dict) else dict.fromkeys(fields, "text")
    sync = SyncInfo("contacts", object, mode, ("email",), kinds, match_only=match_only)
    return Driver(File, {"path": str(path), **more}, sync, options)


def write(sync, *plans):
    changes = [sync.change("insert", {"email": str(n), "plan": plan}) for n, plan in enumerate(plans)]
    return sync.run(changes)


def csv_rows(data):
    return list(csv.DictReader(io.StringIO(data.decode(), newline=""), strict=True))


class Consumer(Rig):
    """Reads the files as a program downstream would, applying each file of changes in turn."""

    def __init__(self, url, extension):
        self.url, self.extension = url, extension
        self.files, self.root = fsspec.core.url_to_fs(url)
        self.planted = {}

    def driver(self, mode):
        self.mode = mode
        return driver(self.url, f"contacts.{self.extension}", mode)

    def plant(self, key, value):
        if self.mode != "full_refresh":
            self.planted[key] = value
            return
        row = json.dumps({"email": key, "plan": value})
        text = f"email,plan\n{key},{value}\n" if self.extension == "csv" else f"{row}\n"
        self.files.pipe(f"{self.root}/contacts.{self.extension}", text.encode())
        if self.extension == "parquet":
            pq.write_table(pa.table({"email": [key], "plan": [value]}), f"{self.root}/contacts.parquet")

    def _items(self):
        for name in sorted(self.files.find(self.root)):
            data = self.files.cat(name)
            if self.extension == "jsonl":
                yield from map(json.loads, data.splitlines())
                continue
            if self.extension == "csv":
                rows = [row | {"plan": row["plan"].removeprefix("'") or None} for row in csv_rows(data)]
            else:
                rows = pq.read_table(name).to_pylist()
            for row in rows:
                fields = {"email": row["email"], "plan": row["plan"]}
                if self.mode == "full_refresh":
                    yield fields
                else:
                    match, create = json.loads(row["_match"]), row["_create"] in ("true", True)
                    yield {"op": row["_op"], "match": match, "fields": fields, "create": create}

    def landed(self):
        if self.mode == "full_refresh":
            return [(row["email"], row["plan"]) for row in self._items()]
        records = dict(self.planted)
        for item in self._items():
            existed = records.pop(item["match"]["email"], self) is not self
            if item["op"] != "delete" and (existed or item.get("create", True)):
                records[item["fields"]["email"]] = item["fields"]["plan"]
        return list(records.items())


class TestFile(Conformance):
    destination = File

    @pytest.fixture(params=["csv", "jsonl", "parquet", pytest.param("memory", marks=pytest.mark.slow)])
    def rig(self, request, tmp_path):
        if request.param == "memory":
            return Consumer(f"memory://{uuid.uuid4().hex}", "jsonl")
        return Consumer(str(tmp_path), request.param)

    @pytest.mark.parametrize("mode", ["update_only"])
    def test_update_only_never_creates(self, sync):
        """A file cannot know which records exist. It tells its reader not to create one."""
        sync.rig.plant("user1@example.com", "free")
        sync.deliver(sync.change("update", 1, "pro"), sync.change("update", 2, "pro"))
        sync.holds({1: "pro"})


def test_json_lines_are_exact_and_one_a_row(tmp_path):
    sync = driver(tmp_path, "contacts.jsonl")
    text = '{"email": "=a\\nb", "plan": {\r\n"n": 12345678901234567890.1234567890}}'
    sync.run([sync.change("insert", {"email": "a"})._replace(payload=text)])
    assert (tmp_path / "contacts.jsonl").read_text() == text.replace("\r\n", "  ") + "\n"


def test_csv_keeps_digits_and_tells_null_from_empty(tmp_path):
    write(
        driver(tmp_path),
        None,
        "",
        Decimal("-1234567890123456.780"),
        Decimal("1E+21"),
        True,
        {"a": [1]},
        "a;=b",
    )
    assert (tmp_path / "contacts.csv").read_bytes().decode().split("\r\n") == [
        "email,plan",
        "0,",
        '1,""',
        "2,-1234567890123456.780",
        "3,1000000000000000000000",
        "4,true",
        '5,"{""a"":[1]}"',
        '6,"a;=b"',
        "",
    ]


def test_csv_defuses_formulas_but_not_numbers_or_phones(tmp_path):
    formulas = [
        AWKWARD,
        "+SUM(A1)",
        "-2+3",
        "@SUM(1)",
        "\t=1",
        "\r=1",
        "  =1",
        "＝1",
        "+1+A1",
        "-1\n=2",
        "+1-x1",
    ]
    harmless = [
        "-5",
        "-1.5e-3",
        "+15550100",
        "+1 (555) 010-0000",
        "+44 20 7946 0000 ext. 12",
        "-",
        "a=b",
        "'a",
    ]
    write(driver(tmp_path, fields=("email", "plan", "=name")), *formulas, *harmless)
    rows = csv_rows((tmp_path / "contacts.csv").read_bytes())
    assert [row["plan"] for row in rows] == [f"'{text}" for text in formulas] + harmless
    assert "'=name" in rows[0]


def test_any_text_comes_back_from_csv(tmp_path):
    @settings(derandomize=True, deadline=None, max_examples=50, database=None)
    @given(st.lists(st.text("=+-@ \t\r\n\",;\\'1a世")))
    def check(texts):
        write(driver(tmp_path), *texts)
        for text, row in zip(texts, csv_rows((tmp_path / "contacts.csv").read_bytes()), strict=True):
            assert row["plan"] in (text, f"'{text}")
            assert not row["plan"].lstrip().startswith(("=", "@")) or len(text.lstrip()) == 1

    check()


def test_each_run_with_changes_adds_one_file(tmp_path):
    sync = driver(tmp_path, "out/contacts.csv", "mirror", {"batch_size": 1})
    delete = sync.change("delete", {"email": "gone"})
    rename = sync.change("update", {"email": "new"}, former=[{"email": "old"}])
    sync.run([delete, rename])
    sync.run([])
    write(sync, "later")
    first, _ = sorted((tmp_path / "out").iterdir())
    assert first.read_text().splitlines() == [
        "_change_id,_op,_match,_create,_omitted,email,plan",
        f'{delete.change_id},delete,"{{""email"":""gone""}}",,,gone,',
        f'{rename.change_id},update,"{{""email"":""old""}}",true,"[""plan""]",new,',
    ]


def test_a_file_is_replaced_whole_or_not_at_all_and_keeps_its_permissions(tmp_path):
    file = tmp_path / "contacts.csv"
    file.write_text("old")
    file.chmod(0o640)
    with driver(tmp_path) as sync:
        sync.destination.begin()
        sync.destination.send([sync.change("insert", {"email": "a"})])
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "old")
    with file.open() as reader:
        write(driver(tmp_path), "new")
        assert reader.read() == "old"
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("email,plan\n0,new\n", 0o640)


@pytest.mark.parametrize("scheme", ["", "local://"])
def test_a_file_that_cannot_be_written_confirms_no_row(tmp_path, scheme):
    (tmp_path / "taken").write_text("")
    delivered = write(driver(f"{scheme}{tmp_path}/taken"), "free")
    assert "Cannot write" in str(delivered.error)
    assert not delivered.outcomes


def test_a_relative_path_starts_at_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(driver("exports", "", options={"format": "JSONL"}), "free")
    assert json.loads((tmp_path / "exports/contacts.jsonl").read_text()) == {"email": "0", "plan": "free"}


def test_a_whole_file_has_only_the_mapped_columns_and_a_file_of_changes_has_the_match_too(tmp_path):
    for name in ("a.csv", "a.jsonl", "a.parquet"):
        write(driver(tmp_path, name, match_only=("email",)), Decimal("1.10"), None)
    assert (tmp_path / "a.csv").read_bytes() == b'plan\r\n1.10\r\n""\r\n'
    assert (tmp_path / "a.jsonl").read_text() == '{"plan":1.10}\n{"plan":null}\n'
    assert pq.read_table(tmp_path / "a.parquet").to_pydict() == {"plan": ["1.10", None]}
    write(driver(tmp_path, "keys.csv", fields=("email",), match_only=("email",)), "free")
    assert (tmp_path / "keys.csv").read_text() == "email\n0\n"
    write(driver(tmp_path, "changes.csv", "upsert", match_only=("email",)), "free")
    assert csv_rows(next(tmp_path.glob("changes-*")).read_bytes())[0]["email"] == "0"


@pytest.mark.parametrize(
    ("name", "given", "delimiter"),
    [("a.tsv", None, "\t"), ("a.csv", "TAB", "\t"), ("a.csv", ";", ";"), ("a.csv", "|", "|"), ("a.csv", "^", "^")],
)
def test_other_delimiters(tmp_path, name, given, delimiter):
    texts = ["a|b", "a;b", "a\tb", "a,b", "a^b", 'a"\nb', None, ""]
    write(driver(tmp_path, name, options={"delimiter": given}), *texts)
    read = "select plan from read_csv(?, delim = ?, header = true, allow_quoted_nulls = false)"
    assert [plan for (plan,) in duckdb.execute(read, [str(tmp_path / name), delimiter]).fetchall()] == texts


def test_a_file_for_excel_has_one_bom_and_no_text_that_it_would_work_out(tmp_path):
    write(driver(tmp_path, options={"bom": True, "batch_size": 1}), "größe", "+1-555-0100", "+15550100", -5)
    text = "\ufeffemail,plan\n0,größe\n1,'+1-555-0100\n2,'+15550100\n3,-5\n"
    assert (tmp_path / "contacts.csv").read_text("utf-8") == text


def test_base64_is_never_escaped_and_text_need_not_be(tmp_path):
    write(driver(tmp_path, "a.csv", fields={"email": "text", "plan": "binary"}), "+AD/")
    write(driver(tmp_path, "b.csv", options={"escape_formulas": False}), "@ann")
    assert [csv_rows((tmp_path / name).read_bytes())[0]["plan"] for name in ("a.csv", "b.csv")] == ["+AD/", "@ann"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_half_a_surrogate_pair_in_json_stays_an_escape(tmp_path, name):
    sync = driver(tmp_path, name, fields={"email": "text", "plan": "json"}, match_only=("email",))
    sync.run([sync.change("insert", {"email": "a"})._replace(payload='{"email":"a","plan":["\\ud800"]}')])
    file = tmp_path / name
    assert "\\ud800" in (pq.read_table(file)["plan"][0].as_py() if name == "a.parquet" else file.read_text())


def test_gzip(tmp_path):
    write(driver(tmp_path, "a.csv.gz", options={"batch_size": 1}), "free", "pro")
    assert gzip.decompress((tmp_path / "a.csv.gz").read_bytes()) == b"email,plan\r\n0,free\r\n1,pro\r\n"
    write(driver(tmp_path, "b.jsonl.gz", "upsert"), "free")
    assert duckdb.sql(f"select fields.plan from '{tmp_path}/b-*Z-*.jsonl.gz'").fetchall() == [("free",)]


# The two zones are never on the same day.
@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "Pacific/Pago_Pago", None])
def test_dated_names(tmp_path, zone):
    before = datetime.now(ZoneInfo(zone or "UTC"))
    write(driver(tmp_path, "{date:%Y/%m}/100%d-{date}.csv", options={"timezone": zone}), "free")
    (file,) = tmp_path.rglob("*.csv")
    assert file in {tmp_path / f"{at:%Y/%m}/100%d-{at.date()}.csv" for at in (before, datetime.now(before.tzinfo))}


def account(path, **options):
    return driver(path, storage_options=options).destination.account()


def test_new_credentials_are_the_same_account_and_another_server_is_not():
    assert account("ftp://a:one@h/x") == account("ftp://a:two@h/x/") != account("ftp://a@h/y")
    assert account("s3://b/x", key="one", secret="one") == account("s3://b/x", key="two", secret="two")
    assert account("s3://b/x", endpoint_url="http://127.0.0.1:1") != account("s3://b/x")
    assert account("sftp://h/x", username="a", password="one") == account("sftp://h/x", username="a", password="two")
    assert account("sftp://h/x", username="a") != account("sftp://h/x", username="b")


@pytest.mark.parametrize(
    ("path", "stored"),
    [("file://./out/", "out"), ("s3://b/x/", "s3://b/x"), ("sftp://a:sftp-password@h:2222/x", "sftp://a@h:2222/x")],
)
def test_the_accounts_that_users_have_stored_still_fit(path, stored):
    sync = driver(path, storage_options={"endpoint_url": "http://127.0.0.1:1", "username": "a"})
    assert list(sync.destination.former_accounts()) == [stored]
    assert account(path) == stored


@pytest.mark.parametrize(
    ("path", "object", "options", "problem"),
    [
        ("out", "../contacts.csv", {}, "inside the destination's `path`"),
        ("out", "/contacts.csv", {}, "inside the destination's `path`"),
        ("out", "{date:..}/contacts.csv", {}, "inside the destination's `path`"),
        ("out", "contacts-{day}.csv", {}, "write {date}"),
        ("out", "contacts-{date:%Q}.csv", {}, "write {date}"),
        ("out", "contacts.xlsx", {}, "no known format"),
        ("out", "contacts.parquet.gz", {}, "compressed already"),
        ("out", "contacts.jsonl", {"bom": True}, "options.bom is for CSV"),
        ("nosuch://bucket", "contacts.csv", {}, "cannot be used"),
        ("simplecache::sftp://h/x", "contacts.csv", {}, "no host key"),
        ("zip://x::sftp://h/x.zip", "contacts.csv", {}, "no host key"),
    ],
)
def test_problems_are_found_offline(path, object, options, problem):
    (found,) = driver(path, object, options=options).destination.problems()
    assert problem in found


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"options": {"delimiter": "\\t"}}, "must be `tab`"),
        ({"options": {"delimiter": '"'}}, "must be `tab`"),
        ({"options": {"timezone": "Mars"}}, "unknown time zone"),
        ({"host_key": "aa:bb"}, "starts with SHA256:"),
    ],
)
def test_bad_settings_are_refused(settings, problem):
    with pytest.raises(ConfigError, match=problem):
        driver("out", **settings)
