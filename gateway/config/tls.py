"""TLS contexts, for the listener and towards engines."""

import ssl
from functools import lru_cache

from spectre.gateway.config.schema import Tls


@lru_cache(maxsize=256)
def client_context(authority: str | None) -> ssl.SSLContext:
    """Cached, so that an endpoint stays equal to itself over a reload and keeps its link."""
    return ssl.create_default_context(cadata=authority)


def server_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    # Without a password, OpenSSL would prompt for one on the terminal.
    context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    return context
