"""Runs a command, and appends the most bytes that it held to a file. A cap of 0 is none.

Usage: peak_memory.py FILE CAP COMMAND...
"""

import resource
import subprocess
import sys

if __name__ == "__main__":
    path, cap, *command = sys.argv[1:]
    if int(cap):
        resource.setrlimit(resource.RLIMIT_DATA, (int(cap), int(cap)))
    code = subprocess.call(command, close_fds=False)
    with open(path, "a") as file:
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024, file=file)
    sys.exit(code)
