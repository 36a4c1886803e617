"""What every kind of step has while it runs: its options, its context and its way to stop."""
