"""Values, rules, evidence and settings, with no database."""
