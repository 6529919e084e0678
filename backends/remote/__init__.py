"""Other hosts' devices: `hybrid worker` offers them, and `--workers` uses them."""
