"""torch's TCPStore as measure.py's peer: `serve`, or `PORT COUNT` to play that many clients."""

import importlib
import json
import signal
import sys
import time

TCPStore = importlib.import_module("torch.distributed").TCPStore


def report(phase: str, began: float) -> None:
    print(json.dumps({"phase": phase, "seconds": time.monotonic() - began}), flush=True)


def play(port: int, count: int) -> None:
    """The barrier is torch's own: each adds one, the last sets a key, and all wait for that."""
    began = time.monotonic()
    clients = [TCPStore("127.0.0.1", port, wait_for_workers=False) for _ in range(count)]
    for number in range(6):
        for client in clients:
            if client.add(f"arrived/{number}", 1) == count:
                client.set(f"open/{number}", "1")
        for client in clients:
            client.wait([f"open/{number}"])
        report("again" if number else "start", began)
        began = time.monotonic()
    time.sleep(3)
    report("idle", began)
    signal.pause()


if sys.argv[1] == "serve":
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    print(json.dumps({"port": store.port}), flush=True)
    signal.pause()
else:
    play(int(sys.argv[1]), int(sys.argv[2]))
