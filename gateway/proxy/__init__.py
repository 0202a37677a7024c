"""Clients' HTTP in, engines' HTTP out."""
