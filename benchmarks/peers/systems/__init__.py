"""One module for each system, with the same five names.

`install()` makes its tables, `serve(place)` is a worker, and `start(job, number, settings)` starts
a run and returns its id. `FINISHED` selects the id and stored result of those runs in a list that
have finished, and `decode` reads such a result. This engine also has `approve(id)`.
"""
