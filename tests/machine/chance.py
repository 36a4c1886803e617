"""What Hypothesis draws, weighted so that examples spend their steps in doubt."""

from hypothesis import strategies as st

from tests.machine.bank import FATES, RETENTION, SETTLE, TIMEOUT
from tests.machine.pricing import PRICING_FATES
from tests.machine.workers import CHAIN_POINTS, POINTS, Mishap

LEASE = 30
BACKOFF, DEADLINE, LEASE_ENDS = 3, TIMEOUT + 1, LEASE + 1
SETTLED, KEY_ENDS = TIMEOUT + SETTLE + 1, RETENTION + 1

either = st.sampled_from([0, -1])
jumps = st.sampled_from([BACKOFF, DEADLINE, LEASE_ENDS, SETTLED, KEY_ENDS])

_of_a_reviewed_send = st.builds(
    Mishap,
    fate=st.sampled_from(FATES),
    point=st.sampled_from([None] * 6 + POINTS),
    freezes=st.booleans(),
    lookup_can_tell=st.sampled_from([True, True, False]),
)
_of_a_chain = st.builds(
    Mishap,
    fate=st.sampled_from(FATES),
    point=st.sampled_from([None] * 4 + CHAIN_POINTS),
    freezes=st.booleans(),
    lookup_can_tell=st.sampled_from([True, True, False]),
    paid_fate=st.sampled_from(PRICING_FATES),
)
mishaps = st.runner().flatmap(
    lambda machine: _of_a_reviewed_send if machine.world.is_reviewed else _of_a_chain
)

# What follows an event: a wait, and the workers' mishap. With None in its place they are busy
# elsewhere, so the next event comes before they look.
sequels = st.tuples(
    st.just(0) | jumps,
    st.sampled_from([True] * 4 + [False]).flatmap(lambda free: mishaps if free else st.none()),
)
