"""The writes of a paid call or a send that meets no obstacle.

Each follows the run's lock as a statement of its own, and so sees all that was committed before it.
Each writes everything or, if any condition fails, nothing. The conditions are stricter than the
rules, which are then asked in the usual way.
"""

from functools import cache

from durable_agent.models import Attempt, Charge, Observation, Operation, Payload, Purse, Receipt
from durable_agent.store.db import COMMIT_DURABLY
from durable_agent.store.postgres import runs
from durable_agent.store.postgres.rows import Insert, after
from durable_agent.store.postgres.runs import CLOCK, COMPLETED, OURS, RENEWED
from durable_agent.store.postgres.statements import Statement

OPERATION, PAYLOAD, ATTEMPT = Insert(Operation), Insert(Payload), Insert(Attempt)
RECEIPT, OBSERVATION, CHARGE = Insert(Receipt), Insert(Observation), Insert(Charge)

MAX_LAG = 1.0

LOCK_RUN = Statement(
    f"SELECT {COMMIT_DURABLY} FROM durable_agent_run WHERE id = %(run)s::uuid FOR NO KEY UPDATE"
)

# The receipt was signed beforehand, so its place in the chain and its time must turn out right.
# STATEMENT_TIMESTAMP() would be the time before the wait for the locks.
_OURS_TO_WRITE = f"""SELECT id FROM durable_agent_run AS own WHERE {OURS}
    AND CLOCK_TIMESTAMP() - %(receipt_created_at)s::timestamp with time zone
        BETWEEN INTERVAL '0' AND INTERVAL '{MAX_LAG} seconds'
    AND %(receipt_sequence)s::integer = 1 + COALESCE((
        SELECT CASE WHEN created_at <= %(receipt_created_at)s::timestamp with time zone
            THEN sequence ELSE -1 END
        FROM durable_agent_receipt WHERE run_id = own.id ORDER BY sequence DESC LIMIT 1
    ), 0)"""

_PROGRESS = f"""UPDATE durable_agent_run SET crashes = 0, {RENEWED}
    WHERE id = (SELECT id FROM cleared) AND (crashes > 0 OR lease_until < {after("renew_below")})"""

_MAY_CALL = """
    AND signing_key_id = %(signing_key)s::text AND restored_at IS NULL
    AND (deadline_at IS NULL OR deadline_at > CLOCK_TIMESTAMP())
    AND NOT EXISTS (SELECT FROM durable_agent_run WHERE id = own.origin_id AND revision > 0)
    AND NOT EXISTS (
        SELECT FROM durable_agent_channel
        WHERE paused_at IS NOT NULL
        AND name IN (%(every_channel)s::text, %(operation_channel)s::text)
    )
    AND NOT EXISTS (
        SELECT FROM durable_agent_operation WHERE held_key = %(operation_held_key)s::varchar
    )
    AND NOT EXISTS (
        SELECT FROM durable_agent_operation AS disputed WHERE dispute <> '' AND EXISTS (
            SELECT FROM durable_agent_step WHERE operation_id = disputed.id AND run_id = own.id
            OFFSET 0
        )
    )"""

_NO_ANCESTOR_OBJECTS = """
    AND NOT EXISTS (
        WITH RECURSIVE ancestors AS (
            SELECT parent_id, revision, state, deadline_at FROM durable_agent_run
            WHERE id = own.parent_id
            UNION ALL
            SELECT next.* FROM ancestors, LATERAL (
                SELECT parent_id, revision, state, deadline_at FROM durable_agent_run
                WHERE id = ancestors.parent_id OFFSET 0
            ) AS next
        )
        SELECT FROM ancestors
        WHERE revision > 0 OR state = 'cancelled' OR deadline_at <= CLOCK_TIMESTAMP()
    )"""

_FIRST_CALL = {"id": "%(purse)s::uuid", "is_set": "false", "calls": "1", "open_calls": "1"}
_COUNT_IN_BUDGET = """
    ON CONFLICT (id) DO UPDATE SET calls = purse.calls + 1, open_calls = purse.open_calls + 1
    WHERE purse.calls < COALESCE(purse.max_calls, %(max_calls)s::bigint)
    AND (purse.max_nano_usd IS NULL OR purse.unpriced_calls = 0
        AND purse.nano_usd + purse.open_calls * purse.dearest_nano_usd < purse.max_nano_usd)
    AND (purse.max_tokens IS NULL
        OR purse.tokens + purse.open_calls * purse.dearest_tokens < purse.max_tokens)
    AND (NOT purse.is_set OR purse.max_calls IS NOT NULL OR purse.tokens > 0
        OR purse.nano_usd > 0 AND purse.max_nano_usd IS NOT NULL OR purse.calls = 0)
    RETURNING (SELECT id FROM wanted)""".replace("purse.", "durable_agent_purse.")

_SETTLE_IN_BUDGET = """UPDATE durable_agent_purse SET
        open_calls = open_calls - 1, revision = revision + 1,
        nano_usd = nano_usd + %(charge_nano_usd)s::bigint,
        tokens = tokens + %(charge_tokens)s::bigint,
        dearest_nano_usd = GREATEST(dearest_nano_usd, %(charge_nano_usd)s::bigint),
        dearest_tokens = GREATEST(dearest_tokens, %(charge_tokens)s::bigint),
        unpriced_calls = unpriced_calls + %(charge_is_unpriced)s::boolean::integer
    WHERE id = %(purse)s::uuid AND EXISTS (SELECT FROM cleared)"""


@cache
def begin(*, is_paid: bool, is_child: bool) -> Statement:
    """Returns the attempt's id, and the clock."""
    blank = {f.attname: "NULL" if f.null else "0" for f in Purse._meta.concrete_fields}
    purse = Insert(Purse, **blank | _FIRST_CALL).sql("FROM wanted") + _COUNT_IN_BUDGET
    return Statement(f"""
    WITH wanted AS ({_OURS_TO_WRITE} {_MAY_CALL} {_NO_ANCESTOR_OBJECTS * is_child}),
    cleared AS ({purse if is_paid else "SELECT id FROM wanted"}),
    progress AS ({_PROGRESS}),
    operation AS ({OPERATION.sql("FROM cleared")}),
    payload AS ({PAYLOAD.sql("FROM cleared")}),
    step AS ({runs.STEP.sql("FROM cleared")}),
    receipt AS ({RECEIPT.sql("FROM cleared")})
    {ATTEMPT.sql("FROM cleared")} RETURNING id::text, {CLOCK}::text
    """)


@cache
def attest(*, is_paid: bool, is_charged: bool) -> Statement:
    """For an operation that has not changed since it was read, and has no other evidence."""
    return Statement(f"""
    WITH cleared AS (
        UPDATE durable_agent_operation SET state = 'done', revision = revision + 1
        WHERE id = %(observation_operation_id)s::uuid AND revision = %(revision)s::integer
        AND EXISTS ({_OURS_TO_WRITE})
        AND NOT EXISTS (
            SELECT FROM durable_agent_observation
            WHERE operation_id = %(observation_operation_id)s::uuid
        )
        RETURNING run_id AS id
    ),
    progress AS ({_PROGRESS}),
    attempt AS (
        UPDATE durable_agent_attempt
        SET reported = 'success', reported_at = %(receipt_created_at)s::timestamp with time zone
        WHERE id = %(attempt)s::bigint AND EXISTS (SELECT FROM cleared)
    ),
    payload AS (
        UPDATE durable_agent_payload SET result_json = %(step_result_json)s::text
        WHERE operation_id = %(observation_operation_id)s::uuid AND EXISTS (SELECT FROM cleared)
    ),
    observation AS ({OBSERVATION.sql("FROM cleared")}),
    {f"purse AS ({_SETTLE_IN_BUDGET})," * is_paid}
    {f"charge AS ({CHARGE.sql('FROM cleared')})," if is_charged else ""}
    step AS ({runs.upsert_step("FROM cleared")})
    {RECEIPT.sql("FROM cleared")} RETURNING {CLOCK}::text
    """)


@cache
def complete() -> Statement:
    """For a run that leaves nothing to void, settle or cancel."""
    return Statement(f"""
    WITH cleared AS (
        UPDATE durable_agent_run SET {COMPLETED} WHERE id = ({_OURS_TO_WRITE} AND revision = 0
            AND NOT EXISTS (
                SELECT FROM durable_agent_operation
                WHERE run_id = own.id AND (state <> 'done' OR dispute <> '') OFFSET 0
            )
            AND NOT EXISTS (
                SELECT FROM durable_agent_run WHERE parent_id = own.id AND finished_at IS NULL
                OFFSET 0
            )
        ) RETURNING id
    )
    {RECEIPT.sql("FROM cleared")} RETURNING {CLOCK}::text
    """)
