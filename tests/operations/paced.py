"""paced.py FOLDER COMMAND...: a program that prints ten lines a second until FOLDER/hurry exists.

A trainer prints each commit, so however fast the machine, its job outlasts a test's faults.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

hurry = Path(sys.argv[1], "hurry")
# A pipe would let it run many lines ahead. The smallest buffer of a socket holds a few.
lines, output = socket.socketpair(type=socket.SOCK_SEQPACKET)
output.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 0)
with output:
    program = subprocess.Popen(sys.argv[2:], stdout=output)
while line := lines.recv(4096):
    os.write(sys.stdout.fileno(), line)
    if not hurry.exists():
        time.sleep(0.1)
sys.exit(program.wait())
