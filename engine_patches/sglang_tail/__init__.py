"""The tail's side: `SPECTRE_DRAFTER=1` on a stock SGLang server.

In the HTTP process: endpoint. In each scheduler: drafting, with streams, forks, memory, passes
and choices. hooks lists every place where they attach to SGLang, and support the engines on which
they stay off.
"""
