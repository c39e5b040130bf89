"""Puts a finished file in its place, so that a reader sees all of it or none."""

import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from dbt_retl.destinations.builtin.file.settings import FileSettings
from dbt_retl.destinations.changes import Fatal, Unavailable
from dbt_retl.errors import RetlError

SFTP_PROTOCOLS = {"sftp", "ssh"}


def draft_of(path: str) -> str:
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name[:50]}.{uuid.uuid4().hex[:12]}.tmp")


def missing_extra(module: str, extra: str) -> Iterator[str]:
    if not find_spec(module):
        yield f"this file needs {module}, which is missing. Install dbt-retl with the extra `{extra}`."


class Store:
    """Any file system of fsspec. The libraries of remote stores are slow to import, and are imported on use."""

    def __init__(self, settings: FileSettings, timeout: float) -> None:
        self.settings = settings
        self.folder = settings.path.removeprefix("file://")
        self.timeout = timeout

    def address(self) -> str:
        """`path`, without credentials."""
        return re.sub(r"(?<=://)([^/:@]*):[^/]*@", r"\1@", self.folder).partition("?")[0].rstrip("/")

    def server(self) -> list[str]:
        """What else in the settings decides where files go."""
        return []

    def problems(self) -> Iterator[str]:
        import fsspec

        for protocol in (link.partition("://")[0] for link in self.folder.split("::")):
            if protocol in SFTP_PROTOCOLS:
                yield "`path` in retl.yml chains SFTP with ::, which would check no host key. Use sftp:// alone."
                continue
            try:
                fsspec.get_filesystem_class(protocol)
            except (ImportError, ValueError) as error:
                yield f"`path` in retl.yml starts with {protocol}://, which cannot be used: {error}"

    def sign_in(self) -> None:
        """Tries the credentials, where that takes no more rights than writing does."""

    def publish(self, content: IO[bytes], name: str) -> None:
        with self.failing_as(f"Cannot write {name}"):
            self._write(content, name)

    @contextmanager
    def failing_as(self, failure: str) -> Iterator[None]:
        try:
            yield
        except RetlError:
            raise
        except Exception as error:  # Each store raises its own library's errors.
            cause = f"{failure}: {type(error).__name__}: {error}".rstrip(":. ")
            if self._is_outage(error):
                raise Unavailable(cause) from None
            raise Fatal(f"{cause}. Check that there is room, and `path` and `storage_options` in retl.yml.") from None

    def _is_outage(self, error: Exception) -> bool:
        return isinstance(error, ConnectionError | TimeoutError)

    def _write(self, content: IO[bytes], name: str) -> None:
        import fsspec

        filesystem, root = fsspec.core.url_to_fs(self.folder, **self.settings.storage_options)
        path = f"{root.rstrip('/')}/{name}"
        draft = draft_of(path)
        filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
        try:
            with filesystem.open(draft, "wb") as file:
                shutil.copyfileobj(content, file)
            filesystem.mv(draft, path)
        except Exception:
            with suppress(Exception):
                filesystem.rm_file(draft)
            raise


class Local(Store):
    def address(self) -> str:
        # As written, so that a checkout in another folder is the same account.
        return posixpath.normpath(self.folder)

    def problems(self) -> Iterator[str]:
        yield from ()

    def _write(self, content: IO[bytes], name: str) -> None:
        path = (Path(self.folder).expanduser() / name).resolve()
        draft = path.with_name(draft_of(path.name))
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(path, draft)
                shutil.copyfileobj(content, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        # The rows count as delivered from here on, so the rename must outlive a power cut where it can.
        with suppress(OSError):
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


class S3(Store):
    def server(self) -> list[str]:
        options = self.settings.storage_options
        endpoint = options.get("endpoint_url") or (options.get("client_kwargs") or {}).get("endpoint_url")
        return [str(endpoint).rstrip("/")] if endpoint else []

    def problems(self) -> Iterator[str]:
        return missing_extra("s3fs", "s3")

    def _is_outage(self, error: Exception) -> bool:
        from botocore import exceptions

        cause = error.__cause__
        if isinstance(cause, exceptions.ClientError):
            return bool(cause.response["ResponseMetadata"]["HTTPStatusCode"] in (429, 500, 502, 503, 504))
        return isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError) or super()._is_outage(error)

    def _write(self, content: IO[bytes], name: str) -> None:
        from s3fs import S3FileSystem

        # An instance of its own, as a transaction takes in the files of all its threads.
        filesystem = S3FileSystem(**self.settings.storage_options, skip_instance_cache=True)
        filesystem.read_timeout = self.timeout
        # An upload has at most 10,000 parts: https://docs.aws.amazon.com/AmazonS3/latest/userguide/qfacts.html
        part = max(8 * 2**20, os.fstat(content.fileno()).st_size // 9000)
        # An upload appears only once it is completed. Outside a transaction, an error would complete it too.
        with filesystem.transaction, filesystem.open(f"{self.folder.rstrip('/')}/{name}", "wb", part) as file:
            shutil.copyfileobj(content, file)
