"""Fetches, compiles and finds the engine: llama.cpp, unpatched, with our plugin beside it."""
