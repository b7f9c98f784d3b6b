"""The external client, scenarios, metrics and the report."""
