"""Serves a GGUF model on any mix of CPUs and GPUs.

What is public is the command line, the HTTP routes and the JSON records. No Python name is.
"""
