"""Run a command, and print its wall seconds, CPU seconds and peak megabytes.

This is a separate, minimal program because a child process inherits its parent's peak resident memory.
"""

import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start_time = time.perf_counter()
    subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print([time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024])
