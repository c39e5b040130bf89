"""An SFTP server, through paramiko itself: fsspec's wrapper trusts any host key."""

import logging
import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from dbt_retl.destinations.builtin.file.storage import Store, draft_of, missing_extra
from dbt_retl.destinations.changes import Fatal

# paramiko logs a traceback for each lost connection, and the error that is raised says as much.
_paramiko_log = logging.getLogger(f"{__name__}.paramiko")
_paramiko_log.addHandler(logging.NullHandler())
_paramiko_log.propagate = False

_PACKET = 32768
_PACKETS_IN_FLIGHT = 64


class Sftp(Store):
    def server(self) -> list[str]:
        options = self.settings.storage_options
        return [f"{name}={options[name]}" for name in ("username", "port") if name in options]

    def problems(self) -> Iterator[str]:
        return missing_extra("paramiko", "sftp")

    def sign_in(self) -> None:
        with self.failing_as(f"Cannot connect to {self.address()}"), self._connected():
            pass

    def missing_host_key(self, client: Any, host: str, key: Any) -> None:
        """paramiko asks this about a key that known_hosts lacks, before it sends any credential."""
        if key.fingerprint not in self.settings.host_key:
            raise self._untrusted(key, changed=bool(self.settings.host_key))

    def _untrusted(self, key: Any, changed: bool) -> Fatal:
        state = "has changed, so this may be another server" if changed else "is unknown"
        return Fatal(
            f"The host key of {self.address()} {state}. Ask the server's owner whether its {key.get_name()} key has "
            f"this fingerprint, and if so set `host_key: {key.fingerprint}` beside `path` in retl.yml."
        )

    def _is_outage(self, error: Exception) -> bool:
        from paramiko import ssh_exception as errors

        lost = isinstance(error, errors.SSHException | errors.NoValidConnectionsError | EOFError)
        return lost or super()._is_outage(error)

    @contextmanager
    def _connected(self) -> Iterator[tuple[Any, str]]:
        """The SFTP session and the folder."""
        import paramiko
        from fsspec.utils import infer_storage_options

        url = infer_storage_options(self.folder)
        options = dict.fromkeys(("timeout", "banner_timeout", "auth_timeout", "channel_timeout"), self.timeout)
        login: dict[str, Any] = {name: url[name] for name in ("username", "password", "port") if name in url}
        login = options | login | self.settings.storage_options
        login["port"] = int(login.get("port", 22))
        if isinstance(login.get("key_filename"), str):
            login["key_filename"] = str(Path(login["key_filename"]).expanduser())
        with paramiko.SSHClient() as client:
            client.set_log_channel(_paramiko_log.name)
            client.set_missing_host_key_policy(self)
            try:
                if not self.settings.host_key:
                    # paramiko stops at a line such as @cert-authority. The keys after it are then unknown.
                    with suppress(paramiko.hostkeys.InvalidHostKey):
                        client.load_system_host_keys()
                client.connect(url["host"], **login)
            except paramiko.BadHostKeyException as error:
                raise self._untrusted(error.key, changed=True) from None
            except paramiko.SSHException as error:
                transport = client.get_transport()
                greeted = transport and transport.is_active() and transport.initial_kex_done
                if not (greeted or isinstance(error, paramiko.AuthenticationException)):
                    raise
                # Not retried, as servers lock an account after a few failures.
                raise Fatal(
                    f"Cannot sign in to {self.address()}: {str(error).rstrip('.')}. Check the user, and "
                    "`password` or `key_filename` under `storage_options` in retl.yml."
                ) from None
            sftp = client.open_sftp()
            sftp.get_channel().settimeout(self.timeout)
            try:
                yield sftp, _folder(url["path"])
            except OSError as error:
                # paramiko reports a lost connection, too, as a bare OSError.
                raise (ConnectionError(error) if sftp.get_channel().closed else error) from None

    def _write(self, content: IO[bytes], name: str) -> None:
        with self._connected() as (sftp, folder):
            path = posixpath.join(folder, name)
            draft = draft_of(path)
            _make_folder(sftp, posixpath.dirname(path))
            try:
                _upload(sftp, content, draft, path)
                _rename(sftp, draft, path)
            except Exception:
                with suppress(Exception):
                    sftp.remove(draft)
                raise


def _folder(path: str) -> str:
    """`/~` is the user's home, where a session starts."""
    if path == "/~" or path.startswith("/~/"):
        return "." + path.removeprefix("/~")
    return path or "/"


def _make_folder(sftp: Any, folder: str) -> None:
    try:
        sftp.stat(folder)
    except FileNotFoundError:
        if folder.strip("./"):
            _make_folder(sftp, posixpath.dirname(folder))
        # Another run may have just made it. If not, the upload fails.
        with suppress(OSError):
            sftp.mkdir(folder)


def _upload(sftp: Any, content: IO[bytes], draft: str, path: str) -> None:
    size = os.fstat(content.fileno()).st_size
    with sftp.open(draft, "wb", 0) as file:
        with suppress(OSError):
            file.chmod(stat.S_IMODE(sftp.stat(path).st_mode or 0o600))
        for number, start in enumerate(range(0, size, _PACKET), 1):
            # paramiko can overlook the errors of pipelined writes, unless a plain write follows them.
            file.set_pipelined(number % _PACKETS_IN_FLIGHT != 0 and start + _PACKET < size)
            file.write(content.read(_PACKET))
    # It also overlooks an error on closing.
    if (stored := sftp.stat(draft).st_size) != size:
        raise OSError(f"the server kept {stored} of {size} bytes")


def _rename(sftp: Any, draft: str, path: str) -> None:
    try:
        sftp.posix_rename(draft, path)
    except OSError:
        # Servers without OpenSSH's extension have only a rename that never replaces.
        try:
            sftp.rename(draft, path)
        except OSError as error:
            if isinstance(error, TimeoutError) or sftp.get_channel().closed:
                raise
            raise Fatal(
                f"The SFTP server refuses to rename the upload to {path}: {error}. Allow renaming. If it cannot "
                "replace a file, give each its own name with {date:%Y%m%d-%H%M%S} in `object`."
            ) from None
