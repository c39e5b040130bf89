"""Runs dbt and the runner as real processes, forked from one that has already imported them."""

import faulthandler
import gc
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["integration_tests.preload"])
_PROGRAMS = {"dbt": ("dbt.cli.main", "cli"), "dbt-retl": ("dbt_retl_runner.cli", "cli")}
PATIENCE = 900 if os.environ.get("RETL_WAREHOUSE") else 180
"""Seconds after which a test takes a process to hang. A warehouse with a JVM takes seconds a statement."""
# dbt searches its whole environment for secrets at every line that it logs.
_INHERITED = ("PATH", "HOME", "LANG", "TMPDIR", "PYTHON", "LD_", "RETL_", "NO_", "SNOWFLAKE_", "AWS_EC2_", "REQUESTS_")
WITH_LOG_FILE = {"DBT_LOG_LEVEL_FILE": "debug"}
QUIET = {
    "DO_NOT_TRACK": "1",
    "DBT_SEND_ANONYMOUS_USAGE_STATS": "false",
    "NO_COLOR": "1",
    "DBT_USE_COLORS": "false",
}


def _main(program, args, folder, env, out, err):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    if program not in _PROGRAMS:
        os.execv(program, [program, *args])
    if program == "dbt":
        # It ends within seconds. A test that reads the log file sets the level itself.
        gc.disable()
        os.environ.setdefault("DBT_LOG_LEVEL_FILE", "none")
    faulthandler.register(signal.SIGUSR1)
    sys.argv = [program, *args]
    module, name = _PROGRAMS[program]
    getattr(import_module(module), name)(args, prog_name=program)


def _on_dbt_2(folder, env):
    from integration_tests.environments import Dbt2

    engine = Dbt2()
    return str(engine.dbt), env | engine.variables(duckdb="type: duckdb" in (folder / "profiles.yml").read_text())


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str

    @property
    def text(self):
        return self.stdout + self.stderr

    def json(self):
        return json.loads(self.stdout)

    def __contains__(self, words):
        return words in self.text


class Process:
    def __init__(self, program, args, folder, env=None):
        self._files = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        inherited = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
        paths = [file.name for file in self._files]
        env = {**inherited, **QUIET, **(env or {})}
        if program == "dbt" and env.get("RETL_DBT") == "2":
            program, env = _on_dbt_2(folder, env)
        arguments = (program, list(map(str, args)), folder, env, *paths)
        self._process = _forks.Process(target=_main, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def signal(self, number):
        os.kill(self.pid, number)

    def running(self):
        return self._process.is_alive()

    def output(self):
        return [Path(file.name).read_text() for file in self._files]

    def wait(self, code=None, timeout=PATIENCE):
        """Asserts the exit code, if one is given, and that there is no traceback."""
        self._process.join(timeout)
        if self._process.is_alive():
            self.signal(signal.SIGUSR1)  # Prints where each thread is stuck.
            self._process.join(1)
            self._process.kill()
            raise TimeoutError("".join(self.output()))
        result = Result(self._process.exitcode, *self.output())
        assert code is None or result.code == code, f"exit code {result.code}, not {code}:\n{result.text}"
        assert "Traceback" not in result, result.text
        return result


def until(condition, explain=lambda: ""):
    """The limit only ends a test that hangs."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)
    return result
