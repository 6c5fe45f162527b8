"""Installs the peers in an environment of their own, races them, and updates the docs."""

import argparse
import subprocess
import sys
import venv
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parents[1]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m asv_bench.peers", description=__doc__)
    parser.add_argument(
        "--env",
        type=Path,
        default=_ROOT / ".venv-peers",
        help="the virtual environment to make or reuse (default: .venv-peers)",
    )
    folder = parser.parse_args().env.resolve()
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    install = ["pip", "install", "--quiet", "-r", str(_HERE / "requirements.txt"), "-e", "."]
    for module in (install, ["asv_bench.peers.report"]):
        if status := subprocess.call([python, "-m", *module], cwd=_ROOT):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
