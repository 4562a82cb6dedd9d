"""The kernel's own count of bytes."""

from pathlib import Path


def counters(interface):
    """Bytes sent and received on an interface of this process's machine, headers and all."""
    lines = Path("/proc/self/net/dev").read_text().replace(":", " ").splitlines()
    fields = next(line.split() for line in lines if line.split()[0] == interface)
    return int(fields[9]), int(fields[1])
