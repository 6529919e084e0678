"""Public accuracy suites. Their items and scorers are others' work; this asks, pairs and reports."""
