"""`spectre check --answers`: whether a running target answers the same with drafts as without.

`run` sends the requests of `cases` through `client`, while `drafter` feeds the target right and
wrong drafts over a link of its own. `compare` tells a wrong answer from rounding.
"""
