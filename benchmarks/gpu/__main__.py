"""Runs the parts of the GPU report, and writes it. Without a GPU it rehearses them on the CPU."""

import argparse
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu import host, report

PART_SECONDS = 470
LOG_END_LINES = 40
OUTPUT, ERRORS = "stdout.txt", "stderr.log"
# Most of the kernel tests' time goes to compiling, one kernel at a time in each process.
IN_PARALLEL = ("-n", "4") if importlib.util.find_spec("xdist") and (os.cpu_count() or 1) > 4 else ()


@dataclass(frozen=True)
class Part:
    arguments: tuple[str, ...]  # of Python, in the repository's root. LOGS stands for a folder
    prints_markdown: bool = True
    needs_vllm: bool = False


def _on_engines(kind: str, value: str) -> Part:
    arguments = "-m", "benchmarks.gpu.part", kind, value, "LOGS"
    return Part(arguments, needs_vllm=kind.startswith("vllm"))


PARTS = {
    "exactness": _on_engines("exactness", "bfloat16"),
    "exactness-float32": _on_engines("exactness", "float32"),
    "kernel-tests": Part(
        ("-m", "pytest", "-q", *IN_PARALLEL, "tests/verify"), prints_markdown=False
    ),
    "kernel-benchmark": Part(("benchmarks/verify_kernel.py", "--json", "LOGS/kernel.json")),
    **{f"speed-{batch}": _on_engines("speed", str(batch)) for batch in (1, 32, 128)},
    **{f"stacked-{what}": _on_engines("stacked", what) for what in ("exactness", "speed")},
    "vllm-exactness": _on_engines("vllm-exactness", "float32"),
    **{f"vllm-speed-{batch}": _on_engines("vllm-speed", str(batch)) for batch in (1, 32, 128)},
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="gpu-report", description=__doc__)
    names = f"default: all of {', '.join(PARTS)}"
    parser.add_argument("parts", nargs="*", metavar="PART", help=names)
    folder = "where results accumulate (default: %(default)s)"
    parser.add_argument("--out", type=Path, default=Path("build/gpu-report"), help=folder)
    args = parser.parse_args(argv)
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"no such part: {', '.join(unknown)}. The parts are {', '.join(PARTS)}")
    failed = False
    for name in args.parts or PARTS:
        logs = args.out.resolve() / "logs" / name
        print(f"Running {name}{'' if host.on_gpu() else ' on the CPU'}; logs in {logs}", flush=True)
        result = run(PARTS[name], logs)
        report.save(args.out, name, result)
        path = report.write(args.out, PARTS)
        print(f"{name}: {result.outcome} after {result.seconds:.0f} s", flush=True)
        failed |= result.failure is not None
    print(f"The report is {path}")
    return int(failed)


def run(part: Part, logs: Path) -> report.Result:
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    began = time.monotonic()
    skipped = host.why_no_vllm() if part.needs_vllm else None
    (logs / OUTPUT).touch()
    failure = None if skipped else _execute(part, logs)
    printed = (logs / OUTPUT).read_text(errors="replace")
    ends = {path.name: _end(path) for path in sorted(logs.glob("*.log"))} if failure else {}
    return report.Result(
        command=shlex.join(["python", *part.arguments]),
        date=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        seconds=time.monotonic() - began,
        on_gpu=host.on_gpu(),
        hardware=host.hardware(),
        versions=host.versions(),
        markdown=printed if part.prints_markdown else report.fenced(_end(logs / OUTPUT)),
        failure=failure,
        log_ends={name: end for name, end in ends.items() if end},
        skipped=skipped,
    )


def _execute(part: Part, logs: Path) -> str | None:
    """Returns how it failed."""
    arguments = [word.replace("LOGS", str(logs)) for word in part.arguments]
    with (logs / OUTPUT).open("w") as output, (logs / ERRORS).open("w") as errors:
        try:
            status = subprocess.run(
                [sys.executable, *arguments],
                cwd=host.ROOT,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                stdout=output,
                stderr=errors,
                timeout=PART_SECONDS,
            ).returncode
        except subprocess.TimeoutExpired:
            return f"stopped at the limit of {PART_SECONDS} s"
    return f"exit status {status}" if status else None


def _end(path: Path) -> str:
    lines = path.read_text(errors="replace").splitlines()[-LOG_END_LINES:]
    return "\n".join(line[:300] for line in lines)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
