"""Erasing, pruning and re-encrypting what runs have stored."""
