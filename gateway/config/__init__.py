"""The configuration: its schema, reading it from a file, and noticing that it changed."""
