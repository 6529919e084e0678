"""Programs for developers: the shaped-model generator and the benchmarks."""
