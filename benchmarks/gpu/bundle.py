"""Packs the GPU report into one file, for a host with torch and Triton but no SGLang or network."""

import argparse
import hashlib
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

from benchmarks.gpu import host

MAX_BYTES = 40_000_000
HERE = Path(__file__).parent
# What SGLang and the gateway import beyond the host's packages, listed in docs/benchmarks.md.
WHEELS = (HERE / "wheels.txt").read_text().split()
PLATFORM = "x86_64-manylinux_2_28"
CACHES = ("__pycache__", "*.pyc")
# SGLang's extensions are built for one version of Python, and a text model needs none of them.
NOT_OF_SGLANG = ("*.so", "multimodal_gen")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="gpu-bundle", description=__doc__)
    add = parser.add_argument
    add("--python", default="3.12", metavar="VERSION", help="the host's (default: %(default)s)")
    add("--out", type=Path, default=Path("build/spectre-gpu.pyz"), help="default: %(default)s")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        add_sources(Path(folder))
        add_sglang(Path(folder, "site"))
        add_wheels(Path(folder, "site"), args.python)
        size = pack(Path(folder), args.python, args.out)
    print(f"{args.out} has {size / 1e6:.1f} MB. On the host, run: python3 {args.out.name}")


def add_sources(root: Path) -> None:
    """The repository's code at the root, and the same as an installed package under site/."""
    project = tomllib.loads((host.ROOT / "pyproject.toml").read_text())
    site = root / "site"
    for name in ("benchmarks", "engine_patches", "tests/verify"):
        _copy(host.ROOT / name, root / name)
    for package, name in project["tool"]["setuptools"]["package-dir"].items():
        _copy(host.ROOT / name, site.joinpath(*package.split(".")))
    (root / host.REVISION_FILE).write_text(host.revision())

    name, version = project["project"]["name"], project["project"]["version"]
    info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = []
    for group, entries in project["project"]["entry-points"].items():
        lines += [f"[{group}]", *(f"{key} = {value}" for key, value in entries.items())]
    (info / "entry_points.txt").write_text("\n".join(lines) + "\n")


def add_sglang(site: Path) -> None:
    """The installed one, with stand-ins for what it imports and the bundle lacks."""
    installed = metadata.distribution("sglang")
    _copy(Path(installed.locate_file("sglang")), site / "sglang", *NOT_OF_SGLANG)
    info = f"sglang-{installed.version}.dist-info"
    _copy(Path(installed.locate_file(info)), site / info, "RECORD")
    _copy(HERE / "standins", site)


def add_wheels(site: Path, python: str) -> None:
    """In the versions of requirements.lock."""
    command = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--no-deps"]
    command += ["--python", sys.executable, "--target", site, "--only-binary", ":all:"]
    command += ["--python-version", python, "--python-platform", PLATFORM]
    subprocess.run([*command, "--constraint", host.ROOT / "requirements.lock", *WHEELS], check=True)


def pack(root: Path, python: str, out: Path) -> int:
    """Returns the size. Extensions cannot be imported from a zip, so the files are a tar in it."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile() as payload:
        with tarfile.open(payload.name, "w:xz", preset=3) as archive:
            archive.add(root, ".")
        data = Path(payload.name).read_bytes()
    with zipfile.ZipFile(out, "w") as bundle:
        bundle.write(HERE / "unpack.py", "__main__.py")
        bundle.writestr("python", python)
        bundle.writestr("digest", hashlib.sha256(data).hexdigest()[:16])
        bundle.writestr("files.tar.xz", data)
    if (size := out.stat().st_size) > MAX_BYTES:
        out.unlink()
        raise SystemExit(f"the bundle has {size / 1e6:.1f} MB, over {MAX_BYTES / 1e6:g} MB")
    return size


def _copy(source: Path, target: Path, *ignored: str) -> None:
    ignore = shutil.ignore_patterns(*CACHES, *ignored)
    shutil.copytree(source, target, ignore=ignore, dirs_exist_ok=True)


if __name__ == "__main__":
    main(sys.argv[1:])
