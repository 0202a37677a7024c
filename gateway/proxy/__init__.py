"""Clients' HTTP in, engines' HTTP out.

`handler.Proxy` admits, reads and routes each `request.ProxiedRequest`, and a `relay.Relay` passes
the answer back. Speculation and shadow mode come in through `hooks`.
"""
