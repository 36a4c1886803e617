"""Django signals that this app sends.

The sender is `Run`. All but `erasing` are sent after the commit, and again only if a process dies
or hangs while sending one.
"""

from django.dispatch import Signal

#: Something has begun to wait for a person. The arguments are `run`, `reason`, `approval`,
#: `operation` and `url`; the last three may be None.
needs_a_person = Signal()

#: A person has approved, edited or rejected an approval, or settled an operation. The arguments are
#: `run`, `decision`, `operation` and `approval`; the last may be None.
person_decided = Signal()

#: A run has ended as completed, failed, rejected or cancelled. The arguments are `run` and `state`.
run_ended = Signal()

#: Runs or a customer are being erased, so the site should delete its own rows of them. It is sent
#: inside the erasing transaction, and what a receiver raises stops the erasure. The arguments are
#: `runs`, which are still whole; `about`, the customer's identifiers, which is empty until no run
#: about them is left; the `user`; and the `labels`, such as a tenant's, to which the rows of
#: `about` must be limited. Pruning sends none.
erasing = Signal()
