"""Django signals that this app sends.

Each is sent after the commit, with the sender `Run`, and again only if a process dies or hangs
while sending it.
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
