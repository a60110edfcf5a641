"""Running a part of gpu.py in a process of its own, which can't take the others' time."""

import os
import signal
import subprocess
import time
from contextlib import suppress

GRACE = 5


def run_for(seconds, command, log, *, done=lambda: False, gently=False, **options):
    """Run `command` until it ends, `done()`, or time is up. Return None, or what went wrong.

    Its output is added to the file `log`, and all that it started ends with it. `gently` first
    sends a Ctrl-C, on which pytest reports what it has. `options` are those of `Popen`.
    """
    deadline = time.monotonic() + seconds - GRACE * gently
    with log.open("a") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(command, start_new_session=True, **streams, **options)
    try:
        while process.poll() is None and not done() and time.monotonic() < deadline:
            time.sleep(0.1)
        if done() or process.poll() == 0:
            return None
        if process.poll() is not None:
            return f"ended with status {process.returncode}"
        if gently:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        return f"was stopped at its limit of {seconds:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
