"""The status page at /spectre/."""
