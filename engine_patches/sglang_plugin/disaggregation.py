"""Where the plugin attaches to a prefill server or a decode server."""


def install() -> None:
    """In a scheduler, with the plugin's other hooks."""
