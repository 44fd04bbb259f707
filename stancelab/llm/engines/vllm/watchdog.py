"""Execute a command, and fork a watchdog that kills the command's process group when standard input closes.

The pipe closes however the parent ends, even by SIGKILL, so a server never outlives it. The watchdog is not a direct
child of the parent, because Ray kills those when a worker ends. Start this script in a new session.
"""

import os
import signal
import sys
import time
from contextlib import suppress

GRACE_PERIOD_SECONDS = 15


def kill_on_eof(server_pid: int) -> None:
    os.setpgid(0, 0)
    sys.stdin.read()
    with suppress(ProcessLookupError):
        os.killpg(server_pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_PERIOD_SECONDS
        while os.getppid() == server_pid and time.monotonic() < deadline:
            time.sleep(0.02)
        os.killpg(server_pid, signal.SIGKILL)


def main(command: list[str]) -> None:
    server_pid = os.getpid()
    if os.fork():
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.execv(command[0], command)
    kill_on_eof(server_pid)


if __name__ == "__main__":
    main(sys.argv[1:])
