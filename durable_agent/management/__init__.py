"""`manage.py durable`. It parses options and prints reports, and has no rules of its own."""
