"""How long things take in a trial. All follows from the lease, which `--lease` may shorten."""

import os

from durable_agent import conf

DEFAULT_LEASE = conf.LEASE_SECONDS.default
LEASE = float(os.environ.get("CHAOS_LEASE", DEFAULT_LEASE))
IS_DEFAULT = LEASE == DEFAULT_LEASE

FREEZE = LEASE * 1.1 + 1.5  # A lease, a sweep, and time for another worker to take over.
# A freeze is shorter than these two together, so that what the tasks declare is true.
TIMEOUT, SETTLE = LEASE * 0.75 + 3.5, LEASE * 0.75 + 2.5
LONGEST_PROVIDER_OUTAGE = LEASE
