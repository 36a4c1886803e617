"""What the admin and the commands both say about runs. It holds no rule of the engine.

Start at `filters` for choosing rows, `viewers` for who may see what, `sentences` for why a run has
stopped, and `documents` for the JSON that the commands print and draw their text from.
"""
