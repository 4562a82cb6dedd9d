"""Returns when a head is gone. It runs on SkyPilot's controller, and imports nothing of Skerry.

A head whose job has ended refuses connections. One that is silent may be cut off only for now.
"""

import socket
import sys
import time


def main(address: str, refused_seconds: float, silent_seconds: float) -> None:
    host, _, port = address.rpartition(":")
    answered_at = time.monotonic()
    while True:
        try:
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
            answered_at = time.monotonic()
        except OSError as error:
            is_refused = isinstance(error, ConnectionRefusedError)
            if time.monotonic() - answered_at > (refused_seconds if is_refused else silent_seconds):
                return
        time.sleep(refused_seconds / 10)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), float(sys.argv[3]))
