"""What the tools read and print. Text from models, files and servers passes through `printable`."""

import argparse
import math
import sys
import unicodedata
from collections.abc import Callable

from tqdm import tqdm

from spectre.gateway.config.schema import ConfigError

_BIDI_CONTROLS = frozenset(map(chr, (*range(0x202A, 0x202F), *range(0x2066, 0x206A))))


class ToolError(Exception):
    """Ends a tool with this message and no traceback."""


def run_tool(name: str, tool: Callable[[argparse.Namespace], int], args: argparse.Namespace) -> int:
    """Returns the tool's exit status, which is 1 after an error and 130 after Ctrl-C."""
    try:
        return tool(args)
    except (ConfigError, ToolError) as error:
        log(f"spectre {name}: {error}")
        return 1
    except KeyboardInterrupt:
        return 130


def non_negative(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number from 0 up, like 0.7, got {text!r}")


def printable(text: str, keep: str = "") -> str:
    """Spells out whatever a terminal would obey or cannot encode, except the `keep` characters."""
    spelled = "".join(
        ascii(char)[1:-1] if char not in keep and _is_control(char) else char for char in text
    )
    encoding = sys.stdout.encoding or "utf-8"
    return spelled.encode(encoding, "backslashreplace").decode(encoding)


def _is_control(char: str) -> bool:
    return char in _BIDI_CONTROLS or unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")


def log(text: str) -> None:
    """Prints to stderr, above any progress bar."""
    tqdm.write(printable(text, keep="\n\t"), file=sys.stderr)
