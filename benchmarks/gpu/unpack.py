"""The bundle's entry point: unpacks it into the user's cache, once, and runs the report there."""

import os
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

# They keep SGLang away from the compiled parts that the bundle lacks.
VARIABLES = {
    "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
}


def unpack(bundle: zipfile.ZipFile) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "spectre")
    root = cache / f"gpu-bundle-{bundle.read('digest').decode()}"
    if not root.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            with tarfile.open(fileobj=bundle.open("files.tar.xz"), mode="r|xz") as archive:
                archive.extractall(Path(folder, "files"), filter="data")
            Path(folder, "files").rename(root)
    return root


def main() -> None:
    with zipfile.ZipFile(Path(__file__).parent) as bundle:
        built_for, here = bundle.read("python").decode(), "{}.{}".format(*sys.version_info)
        if built_for != here:
            sys.exit(
                f"This bundle is for Python {built_for}. Pack one for Python {here}:"
                f" make gpu-bundle ARGS='--python {here}'"
            )
        root = unpack(bundle)
    paths = filter(None, [str(root), str(root / "site"), os.environ.get("PYTHONPATH")])
    env = os.environ | VARIABLES | {"PYTHONPATH": os.pathsep.join(paths)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # SGLang starts in a third of the time with bytecode
    os.execve(sys.executable, [sys.executable, "-P", "-m", "benchmarks.gpu", *sys.argv[1:]], env)


if __name__ == "__main__":
    main()
