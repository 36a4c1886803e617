"""Load and commit.

A decision is a function that reads a `LoadedRun` and changes it. It is run in one of two ways:

- The worker that holds the run calls `Lease.commit(decision)`. The decision reads what the worker
  has loaded, with no lock, and its writes are committed only if none of that has changed.
- Everybody else, such as a reviewer or the sweeper, decides inside `with locked(run_id)`.

Locks are taken in one order: the pauses, a run, its children, its budget. The lock on a run's row
covers all the rows that the run owns, and keeps its receipts in one chain.
"""
