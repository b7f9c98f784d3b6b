"""The flow-matching model of legitimate traffic."""
