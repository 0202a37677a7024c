"""All checks and measurements that need a GPU. docs/gpu.md has the method."""
