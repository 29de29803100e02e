import subprocess
import sys

import pytest

JOB = """
import atexit, os, pathlib, sys

def threads():
    return len(os.listdir("/proc/self/task"))

def record():
    pathlib.Path(sys.argv[1], os.environ["RANK"]).write_text(str(working - threads()))

atexit.register(record)
import torch.distributed as dist
from embedsmith import distributed

dist.init_process_group("gloo")
held = dist.group.WORLD
before = threads()
assert distributed.gather(distributed.rank()) == [0, 1]
working = threads()
assert working > before
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_threads_that_gather_end_before_python_does_even_if_the_default_group_lives_on(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launch, "--nproc-per-node=2", tmp_path / "job.py", tmp_path], check=True, timeout=600)
    assert all(int((tmp_path / rank).read_text()) > 0 for rank in "01")
