"""Real workers that are killed and frozen, and a short chaos run.

Effects are counted at a provider on loopback.
"""
