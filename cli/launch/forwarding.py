"""Chooses the secrets of the head, and the fewer ones of the learners."""

import contextlib
import logging
import netrc
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub

from skerry.common.config.locations import is_hub_id
from skerry.common.config.recipe import Recipe
from skerry.common.errors import SkerryError, kind_of
from skerry.common.protocol.join import JOIN_VARIABLE
from skerry.deploy.request import Secrets
from .flags import LaunchFlags

log = logging.getLogger(__name__)


def secrets_for(recipe: Recipe, flags: LaunchFlags) -> Secrets:
    shared = {name: _value(name, "--secret") for name in flags.secrets}
    own = {name: _value(name, "--head-secret") for name in flags.head_secrets}
    token = huggingface_hub.get_token()
    head = {"HF_TOKEN": token, **(_of_wandb() if recipe.log.wandb_project else {})}
    _warn_of_expiry({**head, **shared, **own}, flags)
    learners = {}
    if flags.learner_hf_token:
        learners["HF_TOKEN"] = _value(flags.learner_hf_token, "--learner-hf-token")
    elif token and "HF_TOKEN" not in shared and flags.on != "slurm" and _needs_token(recipe):
        learners["HF_TOKEN"] = token
        if not _only_reads(token):
            log.warning(
                "WARNING: the learners get your Hub token to download the model, and it may be "
                "able to write. --learner-hf-token VARIABLE gives them one that only reads."
            )
    return Secrets(
        {name: value for name, value in head.items() if value} | shared | own, shared | learners
    )


def _warn_of_expiry(secrets: dict[str, str | None], flags: LaunchFlags) -> None:
    """The head gets a copy of a login, and cannot renew it as this machine does."""
    if (secrets.get("HF_TOKEN") or "").startswith("hf_oauth_") and (flags.output or "").startswith(
        "hf://"
    ):
        log.warning(
            "WARNING: your Hub login came from a browser, and expires. If it does so before the "
            "run ends, the export fails. Set HF_TOKEN to a token from your Hub settings."
        )
    if secrets.get("AWS_SESSION_TOKEN"):
        log.warning("WARNING: AWS_SESSION_TOKEN expires within hours, and then uploads fail.")


def _value(name: str, flag: str) -> str:
    is_name = re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not re.match(r"hf_\w{30}", name)
    if not is_name or name == JOIN_VARIABLE:
        raise SkerryError(f"{flag} takes the name of a variable, and not its value.")
    if not os.environ.get(name):
        raise SkerryError(f"{flag} {name}: that variable is not set here.")
    return os.environ[name]


def _of_wandb() -> dict[str, str | None]:
    found = {
        name: os.environ.get(name) for name in ("WANDB_API_KEY", "WANDB_BASE_URL", "WANDB_ENTITY")
    }
    host = urlsplit(found["WANDB_BASE_URL"] or "https://api.wandb.ai").netloc
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        path = os.environ.get("NETRC") or Path.home() / ".netrc"
        # Not `authenticators`, which would give the default entry's password.
        if login := netrc.netrc(path).hosts.get(host):
            found["WANDB_API_KEY"] = found["WANDB_API_KEY"] or login[2]
    if not found["WANDB_API_KEY"]:
        log.warning("log.wandb_project is set, and this machine has no W&B login for the head.")
    return found


def _needs_token(recipe: Recipe) -> bool:
    """Whether a learner needs a Hub token: for a gated model, or for a task class's downloads."""
    names = recipe.model and recipe.model.name, recipe.data and recipe.data.chat_template
    for name in (name for name in names if name and is_hub_id(name)):
        try:
            huggingface_hub.auth_check(name, token=False)
        except huggingface_hub.errors.OfflineModeIsEnabled:
            continue
        except Exception as error:  # The library has no common base for its failures.
            if kind_of(error) is SkerryError:
                return True
            log.warning("The Hub does not say if %s is public, so it is taken to be.", name)
    return recipe.kind.runs_task_class


def _only_reads(token: str) -> bool:
    with contextlib.suppress(Exception):
        return bool(huggingface_hub.whoami(token)["auth"]["accessToken"]["role"] == "read")
    return False
