"""What a release stored, made usable in a test's folder."""

import hashlib
import json
import shutil
from pathlib import Path

import safetensors.numpy

from skerry.common.protocol import credentials

RELEASES = {"v1": "e8b60c1", "v2": "1b3ec65"}
"""Each folder of recorded data, and the commit that wrote it."""
ROOT = "/PINNED"
SECRETS = {key: f"<{key}>" for key in ("chain", "key", "token", "admin_token")}
TEXT_FILES = "*.json", "*.yaml", "*.md"


def restore(version, folder):
    """Copies the data, with this folder and new secrets in place of the placeholders."""
    shutil.copytree(Path(__file__).with_name(version), folder, dirs_exist_ok=True)
    return fill_in(folder)


def fill_in(folder):
    secret = credentials.obtain(folder / "absent", None)
    replacements = {mark: json.dumps(getattr(secret, key))[1:-1] for key, mark in SECRETS.items()}
    for path in (it for pattern in TEXT_FILES for it in folder.rglob(pattern)):
        data = path.read_bytes()
        for old, new in (replacements | {ROOT: str(folder)}).items():
            data = data.replace(old.encode(), new.encode())
        path.write_bytes(data)
    return folder


def tensor_digest(export):
    (path,) = export.glob("*.safetensors")
    tensors = sorted(safetensors.numpy.load_file(path).items())
    parts = (f"{name} {it.dtype} {it.shape}".encode() + it.tobytes() for name, it in tensors)
    return hashlib.sha256(b"".join(parts)).hexdigest()
