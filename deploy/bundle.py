"""Bundles this build of Skerry, the recipe and its local files for the launched machines."""

import base64
import hashlib
import importlib.util
import os
import re
import shutil
import sys
import zipfile
from importlib import metadata, resources
from pathlib import Path

from skerry.common.config.pinning import local_inputs, with_inputs_beside
from skerry.common.config.recipe import Recipe
from skerry.common.config.recipe_file import write_recipe
from skerry.common.errors import SkerryError
from .request import Request

_PACKAGES = "common", "syncer", "learner", "cli", "deploy"
_BUCKET_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


def write_wheel(folder: Path) -> Path:
    """Builds a wheel from the installed files, so it needs no source tree and no index."""
    own = metadata.distribution("skerry")
    info = f"skerry-{own.version}.dist-info"
    roots = {f"skerry/{name}": Path(str(resources.files(f"skerry.{name}"))) for name in _PACKAGES}
    files = {
        f"{package}/{file.relative_to(root)}": file.read_bytes()
        for package, root in roots.items()
        for file in root.rglob("[!.]*")
        if file.is_file() and file.suffix != ".pyc"
    }
    # In a source tree the metadata is in setuptools' egg-info, under its older name.
    files[f"{info}/METADATA"] = (
        own.read_text("METADATA") or own.read_text("PKG-INFO") or ""
    ).encode()
    files[f"{info}/entry_points.txt"] = (own.read_text("entry_points.txt") or "").encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = "".join(
        f"{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode()[:-1]},"
        f"{len(data)}\n"
        for name, data in files.items()
    )
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()
    path = folder / f"skerry-{own.version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return path


def _pinned(package: str) -> str:
    """Pins a package at this machine's version, without a local tag such as +cpu."""
    try:
        return f"{package}=={metadata.version(package).partition('+')[0]}"
    except metadata.PackageNotFoundError:
        return package


def _extra_packages(recipe: Recipe, output: str) -> set[str]:
    places = recipe.data.places if recipe.data else []
    schemes = {
        place.partition("://")[0]
        for place in (*places, output, recipe.mirror.url or "")
        if "://" in place
    }
    is_needed = {
        "datasets": any(not Path(place).is_absolute() for place in places),
        **dict.fromkeys(recipe.kind.packages, True),
        "bitsandbytes": recipe.tuning.method == "qlora" or recipe.train.optimizer == "adamw_8bit",
        # Some models need these two, so learners get them if this machine has them.
        "flash-linear-attention": importlib.util.find_spec("fla"),
        "num2words": importlib.util.find_spec("num2words"),
        "tensorboard": recipe.log.tensorboard,
        "wandb": recipe.log.wandb_project,
        "aiohttp": schemes & {"http", "https"} or recipe.kind.is_language,  # For pictures' URLs.
    }
    if recipe.kind.reads_pictures:  # A list of pictures may name any bucket.
        schemes |= {"s3", "gs"}
    buckets = {_BUCKET_PACKAGES[scheme] for scheme in schemes if scheme in _BUCKET_PACKAGES}
    return buckets | {package for package, needed in is_needed.items() if needed}


def write_build(folder: Path, recipe: Recipe, output: str) -> None:
    """Writes `setup.sh`, and the wheel and requirements that it installs."""
    folder.mkdir(parents=True, exist_ok=True)
    wheel = write_wheel(folder)
    required = (line for line in metadata.requires("skerry") or () if "extra ==" not in line)
    packages = {re.split(r"[^\w.-]", line)[0] for line in required} | _extra_packages(
        recipe, output
    )
    # The bucket packages each need one exact version of fsspec.
    pins = [_pinned(package) for package in sorted(packages - {"torch", "fsspec"})]
    (folder / "requirements.txt").write_text("\n".join([f"./{wheel.name}", *pins, ""]))
    # A script's own versions win on its learners.
    (folder / "script.txt").write_text("".join(f"{line}\n" for line in recipe.script_requirements))
    of_torch = ["torch", "torchvision"] if importlib.util.find_spec("torchvision") else ["torch"]
    (folder / "torch.txt").write_text("".join(f"{_pinned(package)}\n" for package in of_torch))
    (folder / "python.txt").write_text("{}.{}\n".format(*sys.version_info))
    (folder / "setup.sh").write_bytes(
        resources.files(__package__).joinpath("setup.sh").read_bytes()
    )


def write_inputs(folder: Path, request: Request) -> None:
    """`recipe.yaml`, and beside it the local files that it names. Remote ones stay remote."""
    folder.mkdir(parents=True, exist_ok=True)
    if request.restores:
        return
    recipe = request.recipe
    inputs = local_inputs(recipe)
    names = {role: list(paths) for role, paths in inputs.items()}
    if (model := recipe.model) and "model" in inputs and recipe.kind.is_language:
        model = model.model_copy(update={"known_as": model.known_as or model.name})
        recipe = recipe.model_copy(update={"model": model})
    for role, paths in inputs.items():
        for name, path in paths.items():
            _link(path, folder / role / name)
    write_recipe(with_inputs_beside(recipe, names, "."), folder / "recipe.yaml")


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    if not source.is_file():
        raise SkerryError(f"Cannot read {source}: there is no such file.")
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)
