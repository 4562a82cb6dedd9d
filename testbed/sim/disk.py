"""A disk in memory, which fills up or loses power at a chosen operation."""

import errno

import numpy as np


class Crash(BaseException):
    pass


class MemoryDisk:
    root = "memory"

    def __init__(self, random):
        self.random = random
        self.files = {}
        self.synced = {}
        """How many bytes of each file are durable. A file that is missing here may vanish."""
        self.crash_in = None
        self.is_full = False

    def _point(self):
        if self.crash_in is not None:
            self.crash_in -= 1
            if self.crash_in < 0:
                self.crash_in = None
                raise Crash

    def lose_power(self):
        for name, data in list(self.files.items()):
            safe = self.synced.get(name)
            if safe is None and self.random.random() < 0.5:
                del self.files[name]
                continue
            safe = safe or 0
            tail = data[safe : self.random.randint(safe, len(data))]
            if self.random.random() < 0.3:  # The size reached the disk, and the content did not.
                tail = tail.ljust(len(data) - safe, b"\0")
            self.files[name] = data[:safe] + tail
        self.synced = {name: len(data) for name, data in self.files.items()}

    def names(self, folder):
        inside = (name[len(folder) + 1 :] for name in self.files if name.startswith(folder + "/"))
        return sorted({name.split("/")[0] for name in inside})

    def size(self, name):
        if name not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file", name)
        return len(self.files[name])

    def read(self, name, offset, size):
        self.size(name)
        return np.frombuffer(bytearray(self.files[name][offset : offset + size]), np.uint8)

    def write(self, name, offset, parts):
        self._point()
        data = b"".join(parts)
        before = self.files.get(name, b"")[:offset]
        if name in self.synced:
            self.synced[name] = min(self.synced[name], offset)
        self.files[name] = before + data[: self.random.randint(0, len(data))]
        if self.is_full:
            raise OSError(errno.ENOSPC, "No space left on device")
        self._point()
        self.files[name] = before + data

    def sync(self, name, is_new):
        self._point()
        if is_new or name in self.synced or name.endswith(".partial"):
            self.synced[name] = len(self.files[name])
        self._point()

    def rename(self, old, new):
        self._point()
        for name in self._under(old):
            self.files[new + name[len(old) :]] = self.files.pop(name)
            self.synced[new + name[len(old) :]] = self.synced.pop(name, 0)
        self._point()

    def remove(self, name):
        for inner in self._under(name):
            self._point()
            del self.files[inner]
            self.synced.pop(inner, None)

    def _under(self, path):
        return [name for name in self.files if name == path or name.startswith(path + "/")]
