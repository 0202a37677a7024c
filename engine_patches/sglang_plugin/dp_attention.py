"""Where the plugin attaches to a server with DP attention."""


def install() -> None:
    """In a scheduler, with the plugin's other hooks."""
