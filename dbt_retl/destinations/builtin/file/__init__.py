"""CSV, JSON Lines and Parquet files: the whole dataset, or one file of changes for each run."""

import gzip
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from dbt_retl.destinations.builtin.file.formats import DIFF_COLUMNS, Table
from dbt_retl.destinations.builtin.file.naming import FileName
from dbt_retl.destinations.builtin.file.settings import FileOptions, FileSettings
from dbt_retl.destinations.builtin.file.sftp import Sftp
from dbt_retl.destinations.builtin.file.storage import S3, SFTP_PROTOCOLS, Local, Store, missing_extra
from dbt_retl.destinations.changes import Change, Fatal, Outcome, succeeded
from dbt_retl.destinations.contract import Context, Destination, Limits, SyncInfo


def store_for(settings: FileSettings, timeout: float) -> Store:
    protocol, is_url, rest = settings.path.removeprefix("file://").partition("://")
    if not is_url:
        return Local(settings, timeout)
    is_chain = re.search(r"::\w+://", rest)
    if protocol in ("s3", "s3a") and not is_chain:
        return S3(settings, timeout)
    if protocol in SFTP_PROTOCOLS and not is_chain:
        return Sftp(settings, timeout)
    return Store(settings, timeout)


class File(Destination[FileSettings, FileOptions]):
    settings_model = FileSettings
    options_model = FileOptions
    modes = ("upsert", "mirror", "update_only", "append_only", "delete_only", "archive", "full_refresh")
    limits = Limits(rows=5000, max_rows=100_000, bytes=16_000_000, concurrency=1)
    composite_match = True

    def __init__(self, settings: FileSettings, options: FileOptions, sync: SyncInfo, context: Context) -> None:
        super().__init__(settings, options, sync, context)
        self._file = FileName(sync, options)
        self._name = ""
        self._table = Table(sync, options, self._file)
        self._store = store_for(settings, settings.timeout or self.limits.timeout)
        self._stage: IO[bytes] | None = None

    def account(self) -> str:
        return " ".join([self._store.address(), *self._store.server()])

    def former_accounts(self) -> Iterable[str]:
        return [self._store.address()]

    def problems(self) -> Iterable[str]:
        yield from self._file.problems()
        if self._file.format == "parquet":
            yield from missing_extra("pyarrow", "parquet")
        taken = self.sync.fields.keys() & DIFF_COLUMNS
        if taken and self._file.format != "jsonl" and not self._table.whole:
            yield f"a file of changes has its own column {', '.join(sorted(taken))}. Rename the field."
        yield from self._store.problems()

    def describe(self) -> None:
        # A file has no fields to list, but `check` should meet a wrong host key or password before a run does.
        self._store.sign_in()

    def staged(self) -> bool:
        return True

    def begin(self) -> None:
        self._name = self._file.final(unique=not self._table.whole)
        if self._table.whole:
            self._append("")

    def send(self, changes: Sequence[Change]) -> Iterable[Outcome]:
        self._append(self._table.lines(changes))
        return [succeeded(*changes)]

    @contextmanager
    def _staging(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise Fatal(f"Cannot stage {self._name}: {cause}. Point TMPDIR at a folder with room.") from None

    def _append(self, text: str) -> None:
        with self._staging():
            if self._stage is None:
                # It has no name, so that a killed run leaves nothing behind.
                self._stage = tempfile.TemporaryFile()  # noqa: SIM115
                text = self._table.header() + text
            # A json column can hold half a surrogate pair, which this writes as the JSON escape that it was.
            self._stage.write(text.encode(errors="backslashreplace"))
            self._stage.flush()

    def commit(self) -> None:
        if (stage := self._stage) is None:
            return
        stage.seek(0)
        if not (self._file.gzip or self._file.format == "parquet"):
            self._store.publish(stage, self._name)
            return
        with self._staging(), tempfile.TemporaryFile() as packed:
            if self._file.gzip:
                with gzip.GzipFile("", "wb", 6, packed, mtime=0) as compressed:
                    shutil.copyfileobj(stage, compressed)
            else:
                from dbt_retl.destinations.builtin.file.parquet import write_parquet

                write_parquet(stage, self._table.columns, packed)
            packed.flush()
            packed.seek(0)
            self._store.publish(packed, self._name)

    def close(self) -> None:
        if self._stage:
            with suppress(OSError):
                self._stage.close()
            self._stage = None
