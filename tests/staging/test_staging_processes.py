"""Ctrl-C, exit and fork, in real processes."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import nbreplay as nr

LONG = 120  # Only a failing test waits this long.
START = """
import os, signal, sys, threading, time, types
import nbreplay as nr
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
ones = types.SimpleNamespace(sample=lambda size, **args: 1)
"""


@contextlib.contextmanager
def running(program):
    root, pipe = str(Path(nr.__file__).parents[1]), subprocess.PIPE
    command, variables = [sys.executable, "-uc", START + program], os.environ | {"PYTHONPATH": root}
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=variables) as process:
        try:
            yield process
        finally:
            process.kill()


def test_ctrl_c_ends_each_wait_and_leaves_things_usable():
    program = """
buffer, empty, full = nr.ReplayBuffer(4), nr.StagingArea(), nr.StagingArea(capacity=1)
full.stage(1)
with nr.prefetch(buffer, 1, timeout=None) as batches:
    for wait in (empty.unstage, lambda: full.stage(2), batches.__next__):
        try:
            print("waiting")
            wait()
        except KeyboardInterrupt:
            pass
    empty.stage(*full.unstage())
    assert (empty.unstage(), len(full)) == ((1,), 0)
    print("waiting")
    next(batches)
"""
    with running(program) as process:
        for _ in range(4):
            assert process.stdout.readline() == "waiting\n"
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.03)
            process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=LONG)[1].endswith("KeyboardInterrupt\n")
    assert process.returncode == -signal.SIGINT


def test_interrupts_at_any_point_never_stall_a_hand_over():
    program = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
area, batches = nr.StagingArea(capacity=1), nr.prefetch(ones, 1, depth=1)
for number in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-4 + number * 1e-6)
        while True:
            area.unstage() if len(area) else area.stage(next(batches))
    except KeyboardInterrupt:
        pass
print(next(batches))
"""
    with running(program) as process:
        assert process.communicate(timeout=LONG) == ("1\n", "")


def test_the_interpreter_exits_past_open_iterators():
    program = """
nr._staging.feeder._EXIT_SECONDS = 0.2
buffer = nr.ReplayBuffer.from_steps({"x": [[0.0] * 5000]})
idle, busy = nr.prefetch(buffer, 1), nr.prefetch(buffer, 256)
waiting = nr.prefetch(nr.ReplayBuffer(4), 1, timeout=None)
stuck = nr.prefetch(ones, 1, beta=threading.Event().wait)
next(idle), next(busy)
threading.Thread(target=lambda: [None for _ in busy], daemon=True).start()
threading.Thread(target=nr.StagingArea().unstage, daemon=True).start()
sys.exit(7)
"""
    with running(program) as process:
        assert process.communicate(timeout=LONG) == ("", "")
    assert process.returncode == 7


def test_exit_lets_a_sample_in_progress_end():
    program = """
began = threading.Event()
slow = types.SimpleNamespace(sample=lambda size: (began.set(), time.sleep(0.1), print("ended")))
batches = nr.prefetch(slow, 1, depth=1)
began.wait()
"""
    with running(program) as process:
        assert process.communicate(timeout=LONG) == ("ended\n", "")


def test_a_forked_child_is_told_that_it_has_no_thread():
    program = """
batches = nr.prefetch(ones, 1)
if os.fork() == 0:
    try:
        list(batches)
    except RuntimeError as error:
        print(error)
    sys.exit()
print(os.wait()[1], next(batches))
"""
    with running(program) as process:
        child, parent = process.communicate(timeout=LONG)[0].splitlines()
    assert ("fork" in child, parent) == (True, "0 1")
