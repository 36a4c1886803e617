"""Django signals that this app sends.

The sender is `Run`. All but `erasing` are sent after the commit, and again only if a process dies
or hangs while sending one.
"""

from django.dispatch import Signal

needs_a_person = Signal()
"""Sent when something has begun to wait for a person.

The arguments are `run`, `reason`, `approval`, `operation` and `url`. The last three may be `None`.
"""

person_decided = Signal()
"""Sent when a person has approved, edited or rejected an approval, or settled an operation.

The arguments are `run`, `decision`, `operation` and `approval`. The last may be `None`.
"""

run_ended = Signal()
"""Sent when a run has ended as completed, failed, rejected or cancelled.

The arguments are `run` and `state`.
"""

erasing = Signal()
"""Sent while runs or a customer are being erased, so that you can delete your own rows of them.

It is sent inside the erasing transaction, and what a receiver raises stops the erasure. Pruning
does not send it. The arguments are:

- `runs`: The runs, which are still whole.
- `about`: The customer's identifiers. It is empty until no run about them is left.
- `labels`: The labels, such as a tenant's, to which you must limit the rows that `about` finds.
- `user`: Who erases, or `None`.
"""
