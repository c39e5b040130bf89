"""Runs a command, and prints its exit code and what it took. Its own output goes to standard error.

A process starts with its parent's peak memory, so that parent must be a small one such as this.
"""

import json
import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
    seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(json.dumps([code, seconds, megabytes, usage.ru_utime + usage.ru_stime]))
