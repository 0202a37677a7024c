"""One HTTP client for each kind of engine, and the probe that tells which one a server runs."""
