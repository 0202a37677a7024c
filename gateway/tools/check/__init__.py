"""`spectre check`: probes a deployment's servers, and tests its answers."""
