"""A project with a schema for each tenant, and each library that passes context in headers."""
