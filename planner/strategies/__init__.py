"""One module for each strategy. Each has `place`, which lays a job out on the devices that it is given."""
