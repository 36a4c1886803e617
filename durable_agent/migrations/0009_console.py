import django.db.models.deletion
from django.db import migrations, models

import durable_agent.models.fields
import durable_agent.models.indexes


class Migration(migrations.Migration):
    dependencies = [("durable_agent", "0008_notices")]

    operations = [
        # Only Django's name for this column changes.
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RemoveField(model_name="run", name="title"),
                migrations.AddField(
                    model_name="run",
                    name="chain",
                    field=models.TextField(
                        db_column="title",
                        help_text=(
                            "This lists the short names of the run's tasks, such as `gather | "
                            "draft`."
                        ),
                    ),
                ),
            ]
        ),
        migrations.AddField(
            model_name="run",
            name="given_title",
            field=durable_agent.models.fields.PrivateText(blank=True, db_default="", default=""),
        ),
        migrations.AddField(
            model_name="run",
            name="has_about",
            field=models.BooleanField(
                db_default=False,
                default=False,
                help_text="The run has identifiers to pass on to the runs that it starts.",
            ),
        ),
        migrations.CreateModel(
            name="Identifier",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="identifiers",
                        to="durable_agent.run",
                    ),
                ),
                (
                    "operation_id",
                    models.UUIDField(
                        help_text=(
                            "The identifier belongs to this operation or, if empty, to the whole "
                            "run."
                        ),
                        null=True,
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("title", "title"),
                            ("about", "about"),
                            ("recipient", "recipient"),
                            ("former", "former"),
                        ],
                        max_length=16,
                    ),
                ),
                (
                    "text",
                    durable_agent.models.fields.PrivateText(
                        help_text="This is the identifier as it was given, before normalizing."
                    ),
                ),
                (
                    "key_id",
                    models.CharField(
                        blank=True,
                        help_text=(
                            "The digest was made with the encryption key that has this id, if any."
                        ),
                        max_length=8,
                    ),
                ),
                (
                    "digest",
                    models.CharField(
                        help_text="Searches match this hash of the normalized text.", max_length=32
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        fields=["key_id", "digest", "run"], name="durable_identifier_digest"
                    )
                ],
            },
        ),
        migrations.AddIndex(
            model_name="observation",
            index=durable_agent.models.indexes.RefIndex(
                fields=["ref"], name="durable_observation_ref", where=models.Q(is_stand_in=False)
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="woken_from",
            field=models.CharField(
                blank=True,
                db_default="",
                default="",
                help_text="The run was last woken from a wait for this reason.",
                max_length=32,
            ),
        ),
        migrations.AddField(
            model_name="worker",
            name="send_enabled",
            field=models.TextField(
                help_text=(
                    "This is the repr of the worker's SEND_ENABLED. Older workers do not report it."
                ),
                null=True,
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["finished_at"],
                name="durable_run_failed",
                where=models.Q(("state", "failed")),
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["id"],
                name="durable_run_branches_wait",
                where=models.Q(("other_reasons", ""), _negated=True),
            ),
        ),
        migrations.AlterField(
            model_name="approval",
            name="state",
            field=models.CharField(
                choices=[
                    ("pending", "pending"),
                    ("held", "held"),
                    ("approved", "approved"),
                    ("rejected", "rejected"),
                    ("expired", "expired"),
                    ("void", "void"),
                ],
                max_length=16,
            ),
        ),
        migrations.RemoveIndex(
            model_name="activity",
            name="durable_activity_user",
        ),
        migrations.RemoveIndex(
            model_name="decision",
            name="durable_decision_user",
        ),
        migrations.AddField(
            model_name="run",
            name="earlier_error_json",
            field=durable_agent.models.fields.PrivateJSON(
                help_text=(
                    "This error had last ended the run when a person resumed or revised it."
                ),
                null=True,
            ),
        ),
        migrations.AddIndex(
            model_name="activity",
            index=models.Index(fields=["created_at", "id"], name="durable_activity_time"),
        ),
        migrations.AddIndex(
            model_name="activity",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["username", "created_at", "id"], name="durable_activity_by", where=None
            ),
        ),
        migrations.AddIndex(
            model_name="activity",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["action", "created_at", "id"], name="durable_activity_action", where=None
            ),
        ),
        migrations.AddIndex(
            model_name="decision",
            index=models.Index(fields=["decided_at", "id"], name="durable_decision_time"),
        ),
        migrations.AddIndex(
            model_name="decision",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["username", "decided_at", "id"], name="durable_decision_by", where=None
            ),
        ),
        migrations.AddIndex(
            model_name="decision",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["action", "decided_at", "id"], name="durable_decision_action", where=None
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="is_indexed",
            field=models.BooleanField(
                db_default=False,
                default=True,
                help_text=(
                    "This is false for a run stored by 0.1.0, until `durable reindex` has read it."
                ),
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=durable_agent.models.indexes.Index(
                fields=["is_indexed", "erased_at", "id"],
                name="durable_run_unindexed",
                where=models.Q(("erased_at", None), ("is_indexed", False)),
            ),
        ),
        migrations.AlterField(
            model_name="identifier",
            name="kind",
            field=models.CharField(
                choices=[
                    ("title", "title"),
                    ("about", "about"),
                    ("recipient", "recipient"),
                    ("former", "former"),
                    ("provider_id", "provider id"),
                ],
                max_length=16,
            ),
        ),
        migrations.AddField(
            model_name="operation",
            name="is_partial",
            field=models.BooleanField(
                db_default=False, default=False, help_text="Some of its recipients were refused."
            ),
        ),
        migrations.AddIndex(
            model_name="operation",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["id"], name="durable_operation_partial", where=models.Q(is_partial=True)
            ),
        ),
        # Only the `help_text` of these fields changes.
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    model_name="activity",
                    name="subject",
                    field=models.TextField(
                        blank=True,
                        help_text="The action was about this channel, these steps or this event.",
                    ),
                ),
                migrations.AlterField(
                    model_name="approval",
                    name="claimed_by",
                    field=models.TextField(
                        blank=True,
                        help_text="The review queue handed the approval to the user with this id.",
                    ),
                ),
                migrations.AlterField(
                    model_name="approval",
                    name="permission",
                    field=models.TextField(
                        blank=True,
                        help_text="This is the review's `who`. It is empty if a function says who may decide.",
                    ),
                ),
                migrations.AlterField(
                    model_name="attempt",
                    name="clearance_json",
                    field=models.TextField(
                        help_text="This records who approved the call, and what the checks before it found."
                    ),
                ),
                migrations.AlterField(
                    model_name="attempt",
                    name="is_outage",
                    field=models.BooleanField(
                        db_default=False,
                        default=False,
                        help_text="The attempt's error shows that the provider is unavailable.",
                    ),
                ),
                migrations.AlterField(
                    model_name="attempt",
                    name="is_risky_probe",
                    field=models.BooleanField(
                        db_default=False,
                        default=False,
                        help_text="The attempt tested a provider during an outage, and may need a person if it fails.",
                    ),
                ),
                migrations.AlterField(
                    model_name="attempt",
                    name="key_number",
                    field=models.PositiveSmallIntegerField(
                        db_default=0,
                        default=0,
                        help_text="This says which of the operation's idempotency keys the attempt used.",
                    ),
                ),
                migrations.AlterField(
                    model_name="attempt",
                    name="key_scope",
                    field=models.TextField(
                        blank=True,
                        help_text="The provider honours the attempt's idempotency key within this scope.",
                    ),
                ),
                migrations.AlterField(
                    model_name="attempt",
                    name="reported",
                    field=models.CharField(
                        blank=True,
                        choices=[
                            ("in_flight", "in flight"),
                            ("success", "success"),
                            ("not_sent", "not sent"),
                            ("refused", "refused"),
                            ("key_conflict", "key conflict"),
                            ("unknown", "unknown"),
                        ],
                        help_text="The worker that made the attempt reported this outcome.",
                        max_length=16,
                    ),
                ),
                migrations.AlterField(
                    model_name="attempt",
                    name="settles_at",
                    field=models.DateTimeField(
                        help_text="The call may still take effect until this time."
                    ),
                ),
                migrations.AlterField(
                    model_name="bucket",
                    name="due_at",
                    field=models.DateTimeField(
                        help_text="The sweeper next checks at this time whether the limit has room for a waiting step."
                    ),
                ),
                migrations.AlterField(
                    model_name="bucket",
                    name="starts",
                    field=models.JSONField(
                        default=list,
                        help_text="Recent steps started at these times, in seconds since `created_at`.",
                    ),
                ),
                migrations.AlterField(
                    model_name="budgetusage",
                    name="id",
                    field=models.UUIDField(
                        help_text="The budget belongs to the run with this id.",
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                migrations.AlterField(
                    model_name="budgetusage",
                    name="is_set",
                    field=models.BooleanField(
                        default=False, help_text="The run was given a `Budget`."
                    ),
                ),
                migrations.AlterField(
                    model_name="budgetusage",
                    name="open_calls",
                    field=models.BigIntegerField(
                        default=0,
                        help_text="This many calls are in flight or lost, so their cost is not known.",
                    ),
                ),
                migrations.AlterField(
                    model_name="budgetusage",
                    name="revision",
                    field=models.BigIntegerField(
                        default=0,
                        help_text="This goes up with each change that may let a waiting run spend again.",
                    ),
                ),
                migrations.AlterField(
                    model_name="channel",
                    name="by_outage",
                    field=models.BooleanField(
                        default=False,
                        help_text="The channel was paused automatically, because its provider kept failing.",
                    ),
                ),
                migrations.AlterField(
                    model_name="channel",
                    name="resumed_at",
                    field=models.DateTimeField(
                        help_text="Failures before this time no longer count towards an outage.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="channel",
                    name="revision",
                    field=models.BigIntegerField(
                        db_default=0,
                        default=0,
                        help_text="In the row named `*`, this counts how often people paused or unpaused a channel.",
                    ),
                ),
                migrations.AlterField(
                    model_name="charge",
                    name="created_at",
                    field=models.DateTimeField(
                        auto_now_add=True,
                        help_text="The charge was recorded at this time, by the worker's clock.",
                    ),
                ),
                migrations.AlterField(
                    model_name="charge",
                    name="position",
                    field=models.PositiveIntegerField(
                        help_text="The charge is for the step at this position."
                    ),
                ),
                migrations.AlterField(
                    model_name="charge",
                    name="restarts",
                    field=models.PositiveIntegerField(
                        help_text="The run had restarted this often when the charge was made."
                    ),
                ),
                migrations.AlterField(
                    model_name="decision",
                    name="run_id",
                    field=models.UUIDField(
                        help_text="This is copied from the operation, so that the log needs no join."
                    ),
                ),
                migrations.AlterField(
                    model_name="event",
                    name="sender_hash",
                    field=models.CharField(
                        help_text="If a step sent the event, this hash keeps a retry from sending it twice.",
                        max_length=64,
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="feed",
                    name="counts",
                    field=models.JSONField(
                        default=dict,
                        help_text="This counts the entries added under each key, so that a replay does not repeat them.",
                    ),
                ),
                migrations.AlterField(
                    model_name="feed",
                    name="last_sequence",
                    field=models.BigIntegerField(
                        default=0,
                        help_text="This is the highest sequence number given to an entry. It never goes down.",
                    ),
                ),
                migrations.AlterField(
                    model_name="feed",
                    name="size",
                    field=models.BigIntegerField(
                        default=0, help_text="The feed's current entries take up this many bytes."
                    ),
                ),
                migrations.AlterField(
                    model_name="feedentry",
                    name="key",
                    field=models.CharField(
                        blank=True,
                        help_text="This identifies an event of a workflow, so that a replay recognizes it.",
                        max_length=32,
                    ),
                ),
                migrations.AlterField(
                    model_name="feedentry",
                    name="position",
                    field=models.IntegerField(
                        help_text="The entry is about the text of the model call at this step position.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="feedentry",
                    name="revision",
                    field=models.IntegerField(
                        default=0,
                        help_text="The run had this revision when its workflow added the entry.",
                    ),
                ),
                migrations.AlterField(
                    model_name="notice",
                    name="calls",
                    field=models.PositiveIntegerField(
                        db_default=0,
                        default=0,
                        help_text="This many of the `tries` reached a signal's receivers.",
                    ),
                ),
                migrations.AlterField(
                    model_name="notice",
                    name="due_at",
                    field=models.DateTimeField(
                        help_text="Delivery is next tried at this time. It is empty once the notice is delivered.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="notice",
                    name="key",
                    field=models.CharField(
                        help_text="This hash of the run, the news and the medium keeps a notice from being stored twice.",
                        max_length=64,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                migrations.AlterField(
                    model_name="notice",
                    name="operation_id",
                    field=models.UUIDField(
                        help_text="This is set if the notice is about an operation whose run has ended.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="observation",
                    name="is_stand_in",
                    field=models.BooleanField(
                        default=False,
                        help_text="The `ref` is made up, because the provider's id is not known.",
                    ),
                ),
                migrations.AlterField(
                    model_name="operation",
                    name="accepted_effects",
                    field=models.PositiveIntegerField(
                        default=0,
                        help_text="The operation had this many effects when a person last accepted them.",
                    ),
                ),
                migrations.AlterField(
                    model_name="operation",
                    name="deadline",
                    field=models.DateTimeField(
                        help_text="The last attempt times out at this time.", null=True
                    ),
                ),
                migrations.AlterField(
                    model_name="operation",
                    name="held_key",
                    field=models.CharField(
                        help_text="This equals `key_hash` until the operation releases its business key.",
                        max_length=64,
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="operation",
                    name="key_hash",
                    field=models.CharField(
                        blank=True,
                        help_text="This is a hash of the operation's business key, if it has one.",
                        max_length=64,
                    ),
                ),
                migrations.AlterField(
                    model_name="operation",
                    name="paid_again",
                    field=models.PositiveIntegerField(
                        db_default=0,
                        default=0,
                        help_text="`repeat_unknown` repeated the call this often after an unknown outcome.",
                    ),
                ),
                migrations.AlterField(
                    model_name="operation",
                    name="recoverable",
                    field=models.BooleanField(
                        default=False,
                        help_text="If the last attempt's answer is lost, a worker may recover without a person.",
                    ),
                ),
                migrations.AlterField(
                    model_name="operation",
                    name="restarted_count",
                    field=models.PositiveIntegerField(
                        default=0,
                        help_text="A person reset the retry count after this many attempts.",
                    ),
                ),
                migrations.AlterField(
                    model_name="operation",
                    name="revision",
                    field=models.PositiveIntegerField(
                        default=0, help_text="This goes up with every change to the operation."
                    ),
                ),
                migrations.AlterField(
                    model_name="payload",
                    name="position",
                    field=models.PositiveIntegerField(
                        help_text="This is the step's position, if later payloads of the run may copy from this one.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="payload",
                    name="volatile",
                    field=models.JSONField(
                        default=list,
                        help_text="The arguments with these names are left out of the payload hash.",
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="awaited_id",
                    field=models.UUIDField(
                        help_text="The run waits for the operation, budget or channel with this id.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="change_count",
                    field=models.IntegerField(
                        db_column="signals",
                        default=0,
                        help_text="This goes up when others change the run, so that its worker notices.",
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="detail",
                    field=durable_agent.models.fields.PrivateText(
                        blank=True,
                        help_text="This sentence says why the run waits, or how it ended.",
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="last_commit",
                    field=models.BigIntegerField(
                        help_text="Each commit sets this, so a worker that loses the answer can tell if it succeeded.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="origin_id",
                    field=models.UUIDField(
                        help_text="A step of the run with this id started this run, and does not wait for it.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="origin_position",
                    field=models.IntegerField(
                        help_text="The step at this position in the `origin_id` run started this run.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="other_reasons",
                    field=models.CharField(
                        blank=True,
                        db_default="",
                        default="",
                        help_text="The run's other branches wait for these reasons, separated by spaces.",
                        max_length=255,
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="parent_position",
                    field=models.IntegerField(
                        help_text="The parent's step at this position waits for this run.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="parked_at",
                    field=models.DateTimeField(
                        help_text="The run has been waiting or blocked since this time.", null=True
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="place",
                    field=models.IntegerField(
                        help_text="This is the run's index among the children of the step that waits for it.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="pruned_at",
                    field=models.DateTimeField(
                        help_text="The run was pruned at this time. Its row stays for its key or its receipts.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="restored_at",
                    field=models.DateTimeField(
                        help_text="This is set after a restore, while the run may have done more than the backup shows.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="routed_step",
                    field=models.TextField(
                        help_text="The route in `route_json` was worked out for this step."
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="salt",
                    field=durable_agent.models.fields.PrivateText(
                        blank=True,
                        help_text="This salts the keys that the run's steps derive from values.",
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="shared_budget_id",
                    field=models.UUIDField(
                        db_column="purse_id",
                        help_text="This run spends from the budget of the run with this id.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="tenant_hash",
                    field=models.CharField(
                        blank=True,
                        db_default="unknown",
                        default="",
                        help_text="This is a hash of the tenant within which the run's key is unique.",
                        max_length=64,
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="version",
                    field=models.TextField(
                        blank=True, help_text="The workflow had this version when the run started."
                    ),
                ),
                migrations.AlterField(
                    model_name="slackmessage",
                    name="channel",
                    field=models.CharField(
                        blank=True,
                        help_text="The message goes to this channel. It is empty until the review's function names one.",
                        max_length=100,
                    ),
                ),
                migrations.AlterField(
                    model_name="slackmessage",
                    name="ts",
                    field=models.CharField(
                        blank=True,
                        help_text="Slack gave the message this id when it was posted.",
                        max_length=32,
                    ),
                ),
                migrations.AlterField(
                    model_name="slot",
                    name="called_at",
                    field=models.DateTimeField(
                        help_text="The run was woken at this time to take the slot.", null=True
                    ),
                ),
                migrations.AlterField(
                    model_name="slot",
                    name="position",
                    field=models.IntegerField(
                        help_text="The slot is for the step at this position. It is empty in rows from 0.1.0.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="step",
                    name="branch",
                    field=models.CharField(
                        blank=True,
                        db_default="",
                        default="",
                        help_text="This hash identifies the agent or tool call that took the step, if one did.",
                        max_length=32,
                    ),
                ),
                migrations.AlterField(
                    model_name="step",
                    name="end_order",
                    field=models.IntegerField(
                        help_text="Steps that were open at the same time ended in the order of this number.",
                        null=True,
                    ),
                ),
                migrations.AlterField(
                    model_name="step",
                    name="failures",
                    field=models.IntegerField(
                        default=0,
                        help_text="The step has failed this often since a person last intervened.",
                    ),
                ),
                migrations.AlterField(
                    model_name="step",
                    name="is_kept",
                    field=models.BooleanField(
                        default=False,
                        help_text="A revision kept this step, so it is reused even if its input has changed.",
                    ),
                ),
                migrations.AlterField(
                    model_name="step",
                    name="needs_result",
                    field=models.BooleanField(
                        default=False,
                        help_text="The rest of the run cannot go on without this step's result.",
                    ),
                ),
                migrations.AlterField(
                    model_name="step",
                    name="node_index",
                    field=models.IntegerField(
                        db_column="link",
                        default=0,
                        help_text="The step belongs to the node with this index in the run's plan.",
                    ),
                ),
                migrations.AlterField(
                    model_name="step",
                    name="outages",
                    field=models.IntegerField(
                        db_default=0,
                        default=0,
                        help_text="This many of the step's `failures` were due to an outage of a service.",
                    ),
                ),
                migrations.AlterField(
                    model_name="step",
                    name="revision",
                    field=models.IntegerField(
                        default=0,
                        help_text="The run had this revision when it last reached this step.",
                    ),
                ),
                migrations.AlterField(
                    model_name="worker",
                    name="alive_until",
                    field=models.DateTimeField(
                        help_text="The worker counts as dead after this time, unless it reports again."
                    ),
                ),
                migrations.AlterField(
                    model_name="worker",
                    name="is_idle",
                    field=models.BooleanField(
                        db_default=False,
                        default=False,
                        help_text="The worker has had neither a run nor a task recently.",
                    ),
                ),
                migrations.AlterField(
                    model_name="worker",
                    name="queues",
                    field=models.JSONField(
                        help_text="The worker consumes these queues. There are none while it is cut off from its broker."
                    ),
                ),
            ]
        ),
    ]
