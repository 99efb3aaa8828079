"""The coordinator's own port, and who may use it."""
