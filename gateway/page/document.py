"""The page as one response. It holds no data, and may run only its own script and style."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from aiohttp import web


@cache
def _assemble() -> tuple[str, str]:
    def read(name: str) -> str:
        return (files("spectre.gateway.page") / name).read_text(encoding="utf-8")

    html = read("page.html")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'"
    policy += "; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    for tag, text in (("style", read("page.css")), ("script", read("page.js"))):
        html = html.replace(f"</{tag}>", f"{text}</{tag}>")
        policy += f"; {tag}-src 'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
    return html, policy


def page() -> web.Response:
    html, policy = _assemble()
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
    headers |= {"Cache-Control": "no-cache", "Referrer-Policy": "no-referrer"}
    return web.Response(text=html, content_type="text/html", headers=headers)
