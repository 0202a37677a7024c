"""Names what went wrong, and keeps a failed task or child process from harming the gateway."""
