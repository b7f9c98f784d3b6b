"""The models that FlowGuard protects."""
