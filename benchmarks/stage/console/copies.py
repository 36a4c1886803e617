"""Filling a database with copies of the original runs, and of every row that those own."""

from django.db import connections, transaction
from django.db.models import Model

from durable_agent import models

DAYS = 30
BATCH = 50_000

# Each sort's share, in thousandths. The rest are plain chains that completed.
ENDED = {"sent": 200, "failed": 20, "rejected": 10}
# Runs that have not ended are all among the latest twentieth, with these shares of it.
OPEN = {"review": 100, "careful": 20, "timer": 60, "queued": 40, "unknown": 20}
# A tenant's share in thousandths. The tenant `small` has ten runs at any size.
TENANTS = {"large": 300, "medium": 10}

_OWNED: dict[type[Model], str] = {
    models.Run: "original.id",
    models.Operation: "original.run_id",
    models.Step: "original.run_id",
    models.Approval: "original.run_id",
    models.Receipt: "original.run_id",
    **dict.fromkeys(
        [models.Payload, models.Attempt, models.Observation, models.Decision],
        "(SELECT run_id FROM durable_agent_operation WHERE id = original.operation_id)",
    ),
}

_UUID7 = """
CREATE FUNCTION uuid7(at timestamptz, seed text) RETURNS uuid LANGUAGE sql STRICT AS $$
SELECT (lpad(to_hex((extract(epoch FROM at) * 1000)::bigint), 12, '0')
    || overlay(overlay(left(md5(seed), 20) PLACING '7' FROM 1) PLACING '8' FROM 5))::uuid $$
"""

_CHARGES = """
INSERT INTO durable_agent_charge
    (run_id, position, attempt, nano_usd, tokens, is_unpriced, restarts, created_at)
SELECT run_id, 8, 1, 2000000, 900, false, 0, created_at
FROM durable_agent_operation WHERE kind = 'paid' ORDER BY run_id
"""

# Each run has a title, a ticket and a customer, and each send a recipient. All sends are also
# copied to one archive, which is the costliest address to search for.
_IDENTIFIERS = """
INSERT INTO durable_agent_identifier (run_id, operation_id, kind, text, key_id, digest)
SELECT run_id, operation_id, kind, text, '',
    left(encode(sha256(%s || sha256(%s || convert_to(text, 'UTF8'))), 'hex'), 32)
FROM (
    SELECT copy.id AS run_id, NULL::uuid AS operation_id, own.* FROM copy, LATERAL (VALUES
        ('title', 'refund for ticket ' || n), ('about', n::text), ('about', {customer})
    ) AS own(kind, text)
    UNION ALL
    SELECT copy.id, send.id, 'recipient', unnest(ARRAY[{customer}, 'archive@example.com'])
    FROM copy JOIN durable_agent_operation AS send ON send.run_id = copy.id AND send.kind = 'send'
) AS given ORDER BY run_id
""".format(customer="'customer' || n %% 50000 || '@example.com'")
# With these the SQL above computes `cipher.digest`: an HMAC whose key is empty.
_HMAC_PADS = [b"\x5c" * 64, b"\x36" * 64]


def fill(alias: str, originals: dict[str, models.Run], runs: int) -> None:
    """The same mix at any size, spread evenly over the past month."""
    ids = {sort: f"'{run.pk}'::uuid" for sort, run in originals.items()}
    recent = _pick("n * 7919", {ids[sort]: share for sort, share in OPEN.items()}, "NULL")
    ended = _pick("n * 389", {ids[sort]: share for sort, share in ENDED.items()}, ids["plain"])
    tenants = {f"'{name}'": share for name, share in TENANTS.items()}
    tenant = _pick("hashint8(n) & 1048575", tenants, "'tenant' || n % 200")
    tenant = f"CASE WHEN n % {runs // 10} = 7 THEN 'small' ELSE {tenant} END"
    with connections[alias].cursor() as cursor:
        cursor.execute(_UUID7)
        cursor.execute("SET session_replication_role = replica")  # Checks no foreign key.
        cursor.execute("SET synchronous_commit = off")
        for model in _OWNED:
            name = model._meta.model_name
            cursor.execute(f"CREATE TEMP TABLE old_{name} AS {_originals(model)}")
            cursor.execute(f"ANALYZE old_{name}")
        for first in range(1, runs + 1, BATCH):
            with transaction.atomic(alias):
                cursor.execute(f"""
                    CREATE TEMP TABLE copy ON COMMIT DROP AS
                    SELECT n, at, uuid7(at, n::text) AS id, {tenant} AS tenant,
                        COALESCE(CASE WHEN n > {runs} * 0.95 THEN {recent} END, {ended}) AS copy_of
                    FROM generate_series({first}::bigint, {min(first + BATCH - 1, runs)}) AS n,
                        LATERAL (SELECT now() - (1 - n / {runs}.0) * interval '{DAYS} days') t(at)
                """)
                for model in _OWNED:
                    cursor.execute(_insert(model))
                cursor.execute(_IDENTIFIERS, _HMAC_PADS)
        cursor.execute(_CHARGES)
        cursor.execute("VACUUM ANALYZE")
    connections[alias].close()


def _pick(number: str, shares: dict[str, int], otherwise: str) -> str:
    cases, total = [], 0
    for value, share in shares.items():
        total += share
        cases.append(f"WHEN ({number}) % 1000 < {total} THEN {value}")
    return f"CASE {' '.join(cases)} ELSE {otherwise} END"


def _originals(model: type[Model]) -> str:
    return f"SELECT *, {_OWNED[model]} AS copy_of FROM {model._meta.db_table} AS original"


def _insert(model: type[Model]) -> str:
    changed = {
        "run_id": "copy.id",
        "operation_id": "uuid7(at, n || old.operation_id::text)",
        "approval_id": "CASE WHEN old.approval_id IS NOT NULL THEN n + 100 END",
    }
    own_id = {"run": "copy.id", "operation": "uuid7(at, n || old.id::text)", "approval": "n + 100"}
    changed["id"] = own_id.get(str(model._meta.model_name), "")
    if model is models.Run:
        changed |= {
            "given_title": "'refund for ticket ' || n",
            "has_about": "true",
            "key": "'ticket:' || n",
            "key_hash": "encode(sha256(('ticket:' || n)::bytea), 'hex')",
            "result_id": "md5(n::text)::uuid::text",
            "labels": "jsonb_build_object('tenant', tenant, 'customer', n % 50000)",
        }
    elif model is models.Observation:
        changed |= {"ref": "'msg_' || n || '_' || old.id", "is_stand_in": "false"}
    values = {}
    for field in model._meta.concrete_fields:
        is_time = field.get_internal_type() == "DateTimeField"
        same = f'old."{field.column}"' + (" + (at - now())" if is_time else "")
        if value := changed.get(str(field.column), same):
            values[f'"{field.column}"'] = value
    return f"""
        INSERT INTO {model._meta.db_table} ({", ".join(values)})
        SELECT {", ".join(values.values())}
        FROM copy JOIN old_{model._meta.model_name} AS old USING (copy_of) ORDER BY n
    """
