"""How soon the command answers when it has nothing to compute.

    python benchmarks/startup.py DOCS OUT [key=value ...]

It first makes the run in OUT, unless that is there. Each figure is the median of five, in a new process.
"""

import statistics
import subprocess
import sys
import time


def seconds(words: list[str], status: int) -> float:
    start = time.perf_counter()
    result = subprocess.run([sys.executable, "-m", "embedsmith", *words], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return time.perf_counter() - start


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    run = ["run", sys.argv[1], "-o", *sys.argv[2:]]
    seconds(run, 0)
    for name, words, status in (
        ("--help", ["--help"], 0),
        ("a stage's --help", ["embed", "finetune", "--help"], 0),
        ("a config error", [*run, "learning_rate=fast"], 2),
        ("a cached re-run", run, 0),
    ):
        print(f"{name:18}{statistics.median(seconds(words, status) for _ in range(5)):6.2f} s")


if __name__ == "__main__":
    main()
