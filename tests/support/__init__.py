"""No tests: the providers and tools that the tests share."""
