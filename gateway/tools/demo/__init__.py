"""`spectre demo`: starts real engines and a gateway on this machine."""
