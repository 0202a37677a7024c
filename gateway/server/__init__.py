"""`spectre serve`: its workers, signals and sockets, and the routes under /spectre/."""
