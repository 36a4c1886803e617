"""Seeded state machines of faults, people, branches and revisions.

`conftest.py` says how to make them search for longer.
"""
