"""A site whose runs are watched: its settings, its URLs, its workflows and a streaming model."""
