"""For `--against`: this checkout of the project and another, which take turns."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.harness.servers import ROOT

THIS = "this checkout"


def sides(against: Path | None) -> dict[str, Path]:
    return {THIS: ROOT} | ({"the other": against} if against else {})


def program(folder: Path, checkout: Path, words: Sequence[str]) -> tuple[str, ...]:
    """The command that runs these words on that checkout."""
    return ("env", f"PYTHONPATH={environment(folder, checkout)['PYTHONPATH']}", *words)


def environment(folder: Path, checkout: Path) -> dict[str, str]:
    """The environment in which `spectre` is that checkout's. Its links go under `folder`."""
    path = Path(mkdtemp(dir=folder))
    (path / "spectre").mkdir()
    for package in ("gateway", "compression", "engine_patches"):
        if not (checkout / package).is_dir():
            raise SystemExit(f"{checkout} is no checkout of this project: it has no {package}/")
        (path / "spectre" / package).symlink_to(checkout.resolve() / package)
    return {"PYTHONPATH": str(path)}
