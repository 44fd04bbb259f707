"""Errors, atomic writes, progress, the registry and the version."""
