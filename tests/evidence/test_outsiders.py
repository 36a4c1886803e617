"""Our evidence in other hands: another DSSE library, `openssl`, and a shell with no project."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey

from tests.conftest import on_sqlite
from tests.evidence.conftest import FOUR_OPERATIONS
from tests.site.tasks import main_job
from tests.support.world import approved, started

pytestmark = on_sqlite

SCRIPT = Path(sys.executable).with_name("durable-agent")
DOCS = Path(__file__).parents[2] / "docs/how-to/receipts.md"


@pytest.fixture
def folder(database, manage, reviewer, tmp_path):
    """What an auditor is given."""
    operation = approved(started(main_job()), reviewer).operations.get(kind="send")
    for name, what in {
        "ledger.ndjson": ["ledger"],
        "receipts.ndjson": ["receipts"],
        "keys.pem": ["keys"],
        "disclosure.json": ["disclosure", str(operation.id)],
    }.items():
        (tmp_path / name).write_text(manage("export", *what).out)
    return tmp_path


def shell(folder, *command, stdin=""):
    bare = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
    return subprocess.run(
        command, cwd=folder, env=bare, input=stdin, capture_output=True, text=True
    )


def test_securesystemslib_verifies_every_receipt(folder, manage):
    [listed] = manage("export", "keys", "--json").json["keys"]
    key = SSlibKey.from_crypto(load_pem_public_key(listed["pem"].encode()), keyid=listed["id"])
    lines = (folder / "receipts.ndjson").read_text().splitlines()
    envelopes = [Envelope.from_dict(json.loads(line)) for line in lines]
    assert [list(one.verify([key], 1)) for one in envelopes] == [[listed["id"]]] * 8
    envelopes[0].payload += b" "
    with pytest.raises(VerificationError):
        envelopes[0].verify([key], 1)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed.")
def test_the_documented_openssl_recipe_verifies_every_receipt(folder):
    [recipe] = re.findall(r"```sh\n([^`]*pkeyutl[^`]*)```", DOCS.read_text())
    ran = shell(folder, "sh", "-c", recipe)
    assert (ran.returncode, ran.stdout) == (0, "Signature Verified Successfully\n" * 8)
    receipts = folder / "receipts.ndjson"
    receipts.write_text(receipts.read_text().replace('"payload":"e', '"payload":"f', 1))
    assert shell(folder, "sh", "-c", recipe).stdout.count("Verified Successfully") == 7


def test_the_console_script_needs_no_project(folder):
    checks = ["--keys", "keys.pem", "--disclosure", "disclosure.json"]
    verified = shell(folder, SCRIPT, "verify", "receipts.ndjson", *checks)
    assert (verified.returncode, verified.stderr) == (0, "")
    assert "approved and sent" in verified.stdout
    assert "2 operations: 2 healthy." in shell(folder, SCRIPT, "audit", "ledger.ndjson").stdout
    piped = shell(folder, SCRIPT, "audit", "-", "--json", stdin=FOUR_OPERATIONS.read_text())
    assert (piped.returncode, len(json.loads(piped.stdout)["operations"])) == (1, 4)


def test_a_reader_that_leaves_early_still_gets_the_verdict_of_the_whole_file(database, tmp_path):
    rows = [{"type": "effect", "operationId": n, "effectRef": "x"} for n in range(5_000)]
    rows.append({**rows[-1], "effectRef": "y"})
    (tmp_path / "ledger").write_text("\n".join(map(json.dumps, rows)))
    ran = shell(tmp_path, "sh", "-c", '"$0" audit ledger | head -n 1', SCRIPT)
    assert (ran.stdout, ran.stderr) == ("0: healthy\n", "A person should look at 1 operation.\n")
