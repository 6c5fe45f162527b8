"""Writes results into docs/benchmarks.md."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def table(*rows: list[str]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def setting(*packages: str) -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{processor}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}."


def rewrite(name: str, parts: list[str]) -> str:
    """Replaces what stands between the page's two comments of this name, and returns it."""
    page, text = DOCS / "benchmarks.md", "\n\n".join(parts)
    start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
    before, rest = page.read_text("utf-8").split(start)
    page.write_text(f"{before}{start}\n{text}\n{rest[rest.index(end) :]}", "utf-8")
    return text
