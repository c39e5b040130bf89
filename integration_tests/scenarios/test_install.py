"""The runner from a wheel and from a git URL, and the package by `dbt deps`, all outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from integration_tests.processes import QUIET
from integration_tests.shop import REPO, A, C

SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check", "-q")


def call(*command, cwd, code=0):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("DBT_", "GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=env | QUIET, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    unwanted = shutil.ignore_patterns(".git", ".venv*", ".envs", ".*_cache", ".hypothesis", "__pycache__")
    shutil.copytree(REPO, folder, ignore=unwanted, dirs_exist_ok=True)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for step in (("init",), ("add", "."), ("commit", "-m", "Snapshot"), ("tag", "snapshot")):
        call(*git, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, as a release is."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository, cwd=folder)
    return next(folder.glob("*.whl"))


def install(requirement, folder, without=()):
    """A new environment that holds the runner alone, and borrows all else. Returns its `dbt-retl`."""
    venv.create(folder, symlinks=True)
    python, site = folder / "bin" / "python", next(folder.glob("lib/*/site-packages"))
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for path in SITE_PACKAGES.iterdir():
        if not path.name.startswith("dbt_retl") and path.name not in without:
            (borrowed / path.name).symlink_to(path)
    # The .pth files of a folder that is added so are not read, and one of them points at the checkout.
    (site / "borrowed.pth").write_text(str(borrowed))
    call(python, "-m", "pip", "install", *OFFLINE, "--no-compile", requirement, cwd=folder)

    where = "import dbt_retl, dbt_retl_runner; print(dbt_retl.__file__); print(dbt_retl_runner.__file__)"
    assert [Path(line).parents[1] for line in call(python, "-c", where, cwd=folder).splitlines()] == [site, site]
    return folder / "bin" / "dbt-retl"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_main_job_runs_from_what_is_installed(source, request, repository, pg_shop, receiver, tmp_path_factory):
    shop, url = pg_shop, repository.as_uri()
    requirement = request.getfixturevalue("wheel") if source == "wheel" else f"git+{url}@snapshot"
    runner = install(requirement, tmp_path_factory.mktemp("venv"))
    shutil.rmtree(shop.folder / "dbt_packages")
    shop.write("packages.yml", {"packages": [{"git": url, "revision": "snapshot"}]})
    shop.sync(mode="mirror")
    shop.dbt("deps")
    assert (shop.folder / "dbt_packages/dbt_retl/macros").resolve().is_relative_to(shop.folder)

    shop.build()
    call(runner, "run", cwd=shop.folder)
    assert len(receiver.sent()) == 3
    shop.rows(A, (*C[:2], "team"))
    shop.build()
    call(runner, "run", cwd=shop.folder)
    assert receiver.sent() == [("delete", "b@example.com"), ("update", "c@example.com")]
    assert len(shop.audit("primary_key", "retl_changelog", "status = 'succeeded'")) == 5


@pytest.mark.slow
def test_the_demo_runs_from_the_wheel(wheel, tmp_path):
    shown = call(install(wheel, tmp_path / "venv"), "demo", cwd=tmp_path)
    assert "The CRM got 3 changes" in shown
    assert "delete  succeeded" in shown
    assert [path.name for path in tmp_path.iterdir()] == ["venv"]


def test_without_dbt_the_demo_names_the_extra(wheel, tmp_path):
    runner = install(wheel, tmp_path / "venv", without=["dbt"])
    assert "with its `duckdb` extra" in call(runner, "demo", cwd=tmp_path, code=2)
