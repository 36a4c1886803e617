"""Paid calls and sends. Start with `send.py`, which has the seven stages, and then `gate.py`."""
