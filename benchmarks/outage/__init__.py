"""What a long outage of a provider costs, under default settings."""
