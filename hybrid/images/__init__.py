"""Container images: building them, and running a command in one."""
