"""The gateway: a reverse proxy that offers its targets drafts on the side."""
