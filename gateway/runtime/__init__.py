"""The I/O around speculation: links to targets, the tails' state, and draft calls."""
