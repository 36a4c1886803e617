"""A run's life: starting it, working through its steps, waiting, ending and revising it.

A worker's pass goes from `runner.py` to `chains.py`, which walks the plan, and on to `replay.py`,
which finds each step in `journal.py` or runs it. A workflow's function is run by `workflows.py`,
and its calls of steps come back to `replay.py` through `workflow_calls.py` and `calls.py`.
"""
