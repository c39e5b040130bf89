"""A local disk, moto's S3 server and OpenSSH: a file appears whole or not at all."""

import gzip
import io
import logging
import os
import resource
import select
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from logging.handlers import BufferingHandler

import boto3
import pytest

from dbt_retl.destinations.builtin.file import store_for
from dbt_retl.destinations.builtin.file.settings import FileSettings
from dbt_retl.destinations.changes import Fatal
from dbt_retl.errors import ConfigError
from dbt_retl.validation import validate
from integration_tests.destinations.test_file import driver, write
from integration_tests.file_servers import NO_AWS_ACCOUNT, s3_server, sftp_server

FREE = b"email,plan\r\n0,free\r\n"


@pytest.fixture(autouse=True)
def no_real_credentials(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("AWS_", "SSH_"))]:
        monkeypatch.delenv(name)
    for name, value in {**NO_AWS_ACCOUNT, "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)


class Folder:
    def __init__(self, folder, **settings):
        self.folder, self.settings = folder, {"path": str(folder)} | settings

    def files(self):
        files = [path for path in self.folder.rglob("*") if path.is_file()]
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in files}

    def read(self, name):
        return (self.folder / name).read_bytes()


class Bucket:
    def __init__(self, url):
        self.name = uuid.uuid4().hex
        self.client = boto3.Session("dummy-key", "dummy-secret", region_name="us-east-1").client("s3", endpoint_url=url)
        self.client.create_bucket(Bucket=self.name)
        login = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": url}
        self.settings = {"path": f"s3://{self.name}/out", "storage_options": login}

    def files(self):
        assert not self.client.list_multipart_uploads(Bucket=self.name).get("Uploads")
        keys = [item["Key"] for item in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]
        return {name: self.read(name) for name in (key.removeprefix("out/") for key in keys)}

    def read(self, name):
        return self.client.get_object(Bucket=self.name, Key=f"out/{name}")["Body"].read()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture
def sftp():
    with sftp_server() as server:
        yield server


def check_a_store(place, tmp_path):
    """One test a store, so that parallel workers start moto only once."""
    sync = driver(object="a b/größe.csv", **place.settings)
    assert not list(sync.destination.problems())
    for plan in ("old", "free"):
        assert write(sync, plan).error is None
    assert place.files() == {"a b/größe.csv": FREE}

    class Watched(io.FileIO):
        """Looks at the target each megabyte, which is what a crash at that moment would leave."""

        breaks = True

        def read(self, size):
            if self.tell() % 2**20 == 0:
                assert place.read("a b/größe.csv") == FREE
            if self.breaks and self.tell() > 9 * 2**20:
                raise OSError("the disk broke")
            return super().read(size)

    large = os.urandom(10 * 2**20 + 1)
    (tmp_path / "large").write_bytes(large)
    store = store_for(FileSettings(**place.settings), 60)
    with Watched(tmp_path / "large") as content:
        with pytest.raises(Fatal, match="the disk broke"):
            store.publish(content, "a b/größe.csv")
        assert place.files() == {"a b/größe.csv": FREE}
        content.seek(0)
        content.breaks = False
        store.publish(content, "a b/größe.csv")
    assert place.files() == {"a b/größe.csv": large}

    def run(mode, letter):
        return write(driver(object=f"new/{mode}.csv", mode=mode, **place.settings), letter * 200_000).error

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, ["full_refresh", "full_refresh", "upsert", "upsert"], "abcd")) == [None] * 4
    write(driver(object="empty.jsonl", **place.settings))
    files = place.files()
    assert (files.pop("empty.jsonl"), files.pop("a b/größe.csv")) == (b"", large)
    assert files.pop("new/full_refresh.csv") in [b"email,plan\r\n0," + x * 200_000 + b"\r\n" for x in (b"a", b"b")]
    assert sorted(data[-200_002:-2] for data in files.values()) == [b"c" * 200_000, b"d" * 200_000]


def test_a_local_folder(tmp_path):
    check_a_store(Folder(tmp_path / "out"), tmp_path)


def test_sftp(sftp, tmp_path):
    check_a_store(Folder(sftp.folder, path=sftp.url, **sftp.settings), tmp_path)


@pytest.mark.slow
def test_s3(s3, tmp_path):
    bucket = Bucket(s3)
    check_a_store(bucket, tmp_path)
    delivered = write(driver(**bucket.settings | {"path": "s3://misspelt/out"}), "free")
    assert "bucket does not exist" in str(delivered.error)
    assert not delivered.outcomes
    assert [each["Name"] for each in bucket.client.list_buckets()["Buckets"]] == [bucket.name]


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("name", "remedy"), [("a.csv", "is room"), ("a.csv.gz", "TMPDIR"), ("a.parquet", "TMPDIR")])
def test_a_full_disk_leaves_the_old_file(tmp_path, name, remedy):
    (tmp_path / name).write_text("old")
    sync = driver(tmp_path, name)
    large = os.urandom(2**20).hex()
    with room_for(500_000):
        assert "Point TMPDIR" in str(write(sync, large).error)
    with sync:
        sync.destination.begin()
        sync.destination.send([sync.change("insert", {"email": large})])
        with room_for(500_000), pytest.raises(Fatal, match=remedy):
            sync.destination.commit()
    assert Folder(tmp_path).files() == {name: b"old"}


def test_a_full_sftp_server_leaves_the_old_file():
    with sftp_server(file_blocks=200) as server:
        sync = driver(server.url, **server.settings)
        write(sync, "free")
        delivered = write(sync, "x" * 500_000)
        assert "is room" in str(delivered.error)
        assert not delivered.outcomes
        assert Folder(server.folder).files() == {"contacts.csv": FREE}


def test_a_server_that_cannot_replace_a_file_takes_new_ones_and_keeps_the_old():
    with sftp_server(refused_requests="posix-rename") as server:
        sync = driver(server.url, **server.settings)
        assert write(sync, "free").error is None
        assert "give each its own name" in str(write(sync, "pro").error)
        assert Folder(server.folder).files() == {"contacts.csv": FREE}


def test_sftp_starts_at_the_home_folder_and_keeps_permissions(sftp):
    login = sftp.login | {"username": sftp.user, "port": str(sftp.port)}
    sync = driver("sftp://127.0.0.1/~/files", host_key=[sftp.fingerprint], storage_options=login)
    write(sync, "old")
    file = sftp.folder / "contacts.csv"
    file.chmod(0o600)
    write(sync, "free")
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (FREE, 0o600)


def test_an_unknown_or_changed_host_key_is_refused_before_signing_in(sftp, tmp_path):
    def refusal(**settings):
        error = str(write(driver(sftp.url, storage_options=sftp.login, **settings), "free").error)
        assert f"`host_key: {sftp.fingerprint}`" in error
        return error

    def know(key, more=""):
        (tmp_path / ".ssh/known_hosts").write_text(f"[127.0.0.1]:{sftp.port} {(sftp.home / key).read_text()}{more}")

    assert "is unknown" in refusal()
    (tmp_path / ".ssh").mkdir()
    know("client.pub")
    assert "has changed" in refusal()
    know("host.pub", f"@cert-authority *.example.com {(sftp.home / 'client.pub').read_text()}")
    assert "has changed" in refusal(host_key=sftp.keygen("-lf", "client.pub").split()[1])
    assert "Accepted" not in sftp.log()
    assert write(driver(sftp.url, storage_options=sftp.login), "free").error is None
    assert Folder(sftp.folder).files() == {"contacts.csv": FREE}


def test_a_refused_key_is_tried_once(sftp):
    sftp.keygen("-q", "-t", "ecdsa", "-N", "", "-f", "other")
    login = sftp.login | {"key_filename": str(sftp.home / "other")}
    error = str(write(driver(sftp.url, host_key=sftp.fingerprint, storage_options=login), "free").error)
    assert error.startswith("Cannot sign in")
    assert "attempts" not in error


def test_an_outage_is_retried_and_confirms_nothing(monkeypatch):
    # Where a program has set up no logging, what reaches the root logger goes to standard error.
    logged = BufferingHandler(capacity=1000)
    monkeypatch.setattr(logging.root, "handlers", [logged])
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        once = {"retries": {"max_attempts": 0}}
        s3 = {"key": "dummy", "secret": "dummy", "endpoint_url": f"http://127.0.0.1:{port}", "config_kwargs": once}
        for path, options in [
            ("s3://bucket/out", s3),
            (f"sftp://a@127.0.0.1:{port}/out", {}),
            (f"sftp://a@127.0.0.1:{silent.getsockname()[1]}/out", {}),
        ]:
            delivered = write(driver(path, storage_options=options, timeout=0.1, retry_for=0.1), "free")
            assert "gave up after" in str(delivered.error)
            assert not delivered.outcomes
    assert not [record for record in logged.buffer if record.levelno >= logging.WARNING]


def test_the_log_levels_of_other_libraries_are_left_to_the_host_program(sftp):
    assert write(driver(sftp.url, **sftp.settings), "free").error is None
    assert {logging.getLogger(name).level for name in ("aiobotocore", "botocore", "paramiko", "s3fs")} == {0}


@pytest.mark.slow
def test_a_server_error_from_s3_is_an_outage():
    class Failing(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(500)

    with HTTPServer(("127.0.0.1", 0), Failing) as server, ThreadPoolExecutor() as pool:
        pool.submit(server.serve_forever, 0.01)
        login = {"key": "dummy", "secret": "dummy", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        login["config_kwargs"] = {"retries": {"max_attempts": 0}}
        try:
            delivered = write(driver("s3://bucket/out", storage_options=login, retry_for=0.1), "free")
        finally:
            server.shutdown()
    assert "gave up after" in str(delivered.error)


def test_an_upload_that_is_cut_off_starts_again(sftp):
    def relay(listener, most):
        with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", sftp.port)) as server:
            while most > 0 and (data := (ready := select.select([client, server], [], [])[0][0]).recv(65536)):
                (server if ready is client else client).sendall(data)
                most -= len(data)

    large = os.urandom(2**20).hex()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(60)
        for most in (300_000, 10**9):
            pool.submit(relay, listener, most)
        url = sftp.url.replace(f":{sftp.port}", f":{listener.getsockname()[1]}")
        assert write(driver(url, "a.csv.gz", retry_for=600, **sftp.settings), large).error is None
    files = Folder(sftp.folder).files()
    assert gzip.decompress(files.pop("a.csv.gz")).decode() == f"email,plan\r\n0,{large}\r\n"
    assert [name.endswith(".tmp") for name in files] == [True]


def test_check_names_the_host_key_and_a_run_then_delivers(pg_shop, sftp):
    pg_shop.destination("file", path=sftp.url, storage_options=sftp.login)
    pg_shop.sync(mode="full_refresh", object="contacts.csv", fields=["email", "plan"])
    pg_shop.build()
    assert sftp.fingerprint in pg_shop.retl("check", code=None)
    pg_shop.destination("file", path=sftp.url, **sftp.settings)
    pg_shop.run()
    lines = (sftp.folder / "contacts.csv").read_text().splitlines()
    assert sorted(lines) == ["a@example.com,free", "b@example.com,free", "c@example.com,pro", "email,plan"]


@pytest.mark.parametrize("user", ["ana", "ana@example.com"])
@pytest.mark.parametrize(
    "password",
    ["Xk3abc/Zq9efg", "Xk3abc?Zq9efg", "Xk3abc#Zq9efg", "Xk3abc[Zq9efg]", "/Zq9efg", ":/Zq9efg", "Xk3abc@a/Zq9efg"],
)
def test_a_password_that_breaks_the_url_is_refused_and_not_shown(user, password):
    with pytest.raises(ConfigError, match="under `storage_options`") as refusal:
        validate(FileSettings, {"path": f"sftp://{user}:{password}@127.0.0.1/out"}, "retl.yml")
    assert "Xk3abc" not in str(refusal.value) and "Zq9efg" not in str(refusal.value)


@pytest.mark.parametrize(
    "path",
    [
        "sftp://ana@127.0.0.1/ana@example.com",
        "sftp://ana@127.0.0.1:22/ana@example.com",
        "sftp://[::1]:22/ana@example.com",
        "zip://out::s3://bucket/ana@example.com",
    ],
)
def test_a_folder_with_an_at_sign_is_not_taken_for_a_password(path):
    assert validate(FileSettings, {"path": path}, "retl.yml").path == path


def test_a_port_that_may_be_the_start_of_a_password_is_refused():
    with pytest.raises(ConfigError, match="or the port, under `storage_options`"):
        validate(FileSettings, {"path": "sftp://ana:22/Zq9efg@127.0.0.1/out"}, "retl.yml")
