"""Detects hardware, reads a model's facts and chooses a plan. Internal: see docs/architecture.md."""
