"""`spectre bench`: measures a running deployment with and without drafts."""
