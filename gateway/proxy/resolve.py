"""A host name's addresses."""

import asyncio
import ipaddress
import socket

TIMEOUT_SECONDS = 10.0
MAX_ADDRESSES = 1024


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


async def resolve(host: str) -> tuple[str, ...]:
    """Raises OSError. A name with both families lists each machine twice, so IPv4 wins."""
    if is_address(host):
        return (host,)
    async with asyncio.timeout(TIMEOUT_SECONDS):
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
    return tuple(sorted({str(entry[4][0]) for entry in ipv4 or found}))[:MAX_ADDRESSES]
