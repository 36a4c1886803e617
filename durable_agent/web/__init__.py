"""Pages and streams for people outside the admin. `durable_agent.urls` has their addresses."""
