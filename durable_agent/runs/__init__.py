"""A run's life: starting it, working through its steps, waiting, ending and revising it."""
