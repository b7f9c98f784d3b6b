"""TorchServe handlers: one adapter, and one entry file a defense."""
