"""Runs a released commit, and saves what it stored for `test_upgrade.py`.

    python -m tests.upgrade.record v0_1_0

It needs git's history and PostgreSQL. The test needs neither, since it reads only the saved file.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

HERE = Path(__file__).parent
STORED = "stored.tar.xz"


def record(name):
    release = import_module(f"tests.upgrade.{name}")
    with tempfile.TemporaryDirectory(prefix="release-") as temporary:
        site, stored = Path(temporary, "site"), Path(temporary, "stored")
        archive = Path(temporary, "release.tar")
        git = ["git", "archive", "--output", archive, release.COMMIT]
        subprocess.run(git, cwd=HERE.parents[1], check=True)
        shutil.unpack_archive(archive, site, filter="data")
        shutil.copytree(HERE, site / "tests/upgrade", dirs_exist_ok=True)
        # Errors are stored with their tracebacks, which should name no folder of the developer's.
        (site / ".venv").symlink_to(sys.prefix)
        (home := Path(temporary, "python")).symlink_to(sys.base_prefix)
        stored.mkdir()
        paths = {"PYTHONHOME": home, "PYTHONPATH": site, "RECORD_INTO": stored}
        subprocess.run(
            [site / ".venv/bin/python", "-m", "pytest", f"tests/upgrade/{name}/recording.py"],
            cwd=site,
            env={**os.environ, **{name: str(path) for name, path in paths.items()}},
            check=True,
        )
        if not any(stored.iterdir()):
            sys.exit("Nothing was recorded. Start PostgreSQL, or set TEST_POSTGRESQL_URL.")
        shutil.move(shutil.make_archive(str(stored), "xztar", stored), HERE / name / STORED)


if __name__ == "__main__":
    record(*sys.argv[1:])
