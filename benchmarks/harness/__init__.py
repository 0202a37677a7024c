"""What the benchmarks share, and the programs that they start. The tests use `servers` too."""
