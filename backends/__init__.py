"""Builds the engine and turns a plan into worker processes. Internal: see docs/architecture.md."""
