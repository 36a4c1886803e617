"""Check a sample of users' code as their own mypy and pyright would, outside the checkout.

The argument is a folder that holds celery-types. The sample must pass with and without that. The
fourth case, mypy without it, is part of the project's own run of mypy.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MYPY = ["mypy", "--strict", f"--cache-dir={ROOT / '.mypy_cache/as-a-user'}"]
PYRIGHT = ["pyright", f"--pythonpath={sys.executable}"]
PYRIGHT_SETTINGS = {"typeCheckingMode": "standard", "reportUnnecessaryTypeIgnoreComment": "error"}


def main(celery_types: str) -> int:
    stubs = Path(celery_types).resolve()
    cases = {
        "mypy, with celery-types": (MYPY, [ROOT, stubs]),
        "pyright, with celery-types": (PYRIGHT, [ROOT, stubs]),
        "pyright, without celery-types": (PYRIGHT, [ROOT]),
    }
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(ROOT / "tests/typed/sample.py", folder)
        Path(folder, "pyrightconfig.json").write_text(json.dumps(PYRIGHT_SETTINGS))
        checks = {
            name: subprocess.Popen(
                [sys.executable, "-m", *command, "sample.py"],
                cwd=folder,
                env={
                    **os.environ,
                    "PYTHONPATH": os.pathsep.join(map(str, path)),
                    "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1",  # Or it looks online for a newer one.
                },
                stdout=subprocess.PIPE,
                text=True,
            )
            for name, (command, path) in cases.items()
        }
        for name, check in checks.items():
            print(f"{name}: {check.communicate()[0]}", end="")
    return any(check.returncode for check in checks.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
