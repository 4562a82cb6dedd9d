"""The join file: the syncer's address, its certificate and a token."""

import dataclasses
import os
from dataclasses import dataclass, field
from pathlib import Path

from skerry.common import documents
from skerry.common.errors import SkerryError

JOIN_VARIABLE = "SKERRY_JOIN"
NAME_VARIABLE = "SKERRY_NAME"
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Join:
    address: str
    certificate: str = field(repr=False)
    """PEM. The only root that the connection trusts."""
    server_name: str
    """The name in that certificate, so that the address may change."""
    token: str = field(repr=False)
    format: int = 1

    def write(self, path: Path) -> None:
        documents.replace_file(path, documents.dump(self, indent=2) + b"\n", mode=0o600)


def split_address(address: str, what: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise SkerryError(f"{what} must be HOST:PORT, not {address[:80]!r}.")
    return host, int(port)


def load_join(path: str | os.PathLike[str] | None, address: str | None = None) -> Join:
    """Read the join file, or without one the environment variable that holds its content."""
    if path is None:
        source, data = JOIN_VARIABLE, os.environ.get(JOIN_VARIABLE, "").encode()
        if not data:
            raise SkerryError(f"Give the syncer's join.json, or its content in {JOIN_VARIABLE}.")
    elif str(path).lstrip().startswith("{"):
        raise SkerryError(f"Give the join file's path. Its content belongs in {JOIN_VARIABLE}.")
    else:
        source = f"The join file {path}"
        try:
            with open(path, "rb") as file:
                data = file.read(_MAX_BYTES)
        except OSError as error:
            raise SkerryError(f"Cannot read the join file {path}: {error.strerror}.") from None
    join = documents.parse(Join, documents.decode(data, "replace").encode(), source)
    if not (join.token.isascii() and join.token.isprintable()):
        raise SkerryError(f"{source} has a damaged token. Copy it from the syncer again.")
    join = dataclasses.replace(join, address=address or join.address)
    split_address(join.address, "The syncer's address")
    return join
