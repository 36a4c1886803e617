"""The first release. Its tasks stand for a user's code, which an upgrade must not have to change.

After a change to the `before` or `last` of a case, run `python -m tests.upgrade.record v0_1_0`.
"""

COMMIT = "6a50a07"
MIGRATION = "0001_initial"
CASES = ["reviews", "recovery", "workflows", "values", "keys", "integrations"]

# Choices of a column that no code of the release writes.
NEVER_STORED = {"Attempt.reported=in_flight", "Step.kind=workflow"}

# Long enough for every lease, deadline and retry that the release left behind.
SECONDS_TO_RECOVER = 3600

SECRET_KEY = "the secret of a site that is upgraded"
DURABLE_AGENT = {
    "SEND_ENABLED": True,
    "STORAGE": "values",
    "ENCRYPTION_KEYS": ["an encryption key for the upgrade's test"],
    "HTTP_HOSTS": {"hooks.example.test": {"ref": "id"}},
    "HTTP_SECRETS": {
        "hooks": {
            "value": "whsec_c2lnbmluZyBrZXkgZm9yIHRlc3RzIG9ubHk=",
            "hosts": ["hooks.example.test"],
        }
    },
}
