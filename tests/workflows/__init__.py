"""Workflows in one process. Races are forced, with each side winning."""
