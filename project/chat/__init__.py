"""A chat in which a customer watches the answers arrive, and confirms their own refund."""
