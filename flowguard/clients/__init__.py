"""Who a client is, and what the per-client defenses remember of it."""
