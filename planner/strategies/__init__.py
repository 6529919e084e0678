"""One module for each strategy. Each has `propose`, which yields ways to lay a job out on some devices."""
