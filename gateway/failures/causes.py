"""Names the cause of an exception in our own words, for the status, the page and the log.

A library's text is written for its own developers, and may quote a reply or a header.
"""

import os
import socket
import ssl

import aiohttp


def describe(error: BaseException) -> str:
    """A phrase in lower case, to follow the name of the server or the file that failed."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return describe(error.certificate_error)
        case aiohttp.ClientConnectorError():
            return describe(error.os_error)
        case ssl.SSLCertVerificationError():
            return f"its certificate is refused ({error.verify_message}); see `ca_file`"
        case ssl.SSLError():
            return "TLS failed; check that this port takes https"
        case socket.gaierror(errno=socket.EAI_AGAIN):
            return "the name server does not answer"
        case socket.gaierror():
            return "its name has no address"
        case TimeoutError():
            return "it does not answer in time"
        case aiohttp.ClientResponseError():
            return "its answer is not valid HTTP; check the URL's port and scheme"
        case aiohttp.ClientPayloadError():
            return "its answer was cut short"
        case OSError(errno=int(number)) if number > 0:
            return os.strerror(number).lower()
        case aiohttp.ServerDisconnectedError() | ConnectionError():
            return "it closed the connection"
        case aiohttp.ClientError() | OSError():
            return "the connection failed"
        case MemoryError():
            return "the gateway is out of memory"
    return f"a fault in the gateway ({type(error).__name__}); its log has the traceback"
