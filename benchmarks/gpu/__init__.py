"""All checks and measurements that need a GPU. docs/benchmarks.md has the method."""
