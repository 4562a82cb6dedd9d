"""Refuses a launch that SkyPilot could not carry out, before any machine is rented."""

import logging

from skerry.common.errors import SkerryError
from skerry.deploy.request import Request
from .sky_calls import call
from .sky_tasks import MARKETPLACES, cloud_of, head_resources, infra_of, learner_resources

log = logging.getLogger(__name__)

_LACKS = {
    "enabled": "is not one of SkyPilot's enabled clouds. Run `sky check`.",
    "open_ports": "cannot open the head's port. Name another cloud with --head.",
    "autodown": "cannot end a machine by itself, which would be paid for after the run.",
    "spot_instance": "has no spot machines. Pass --on-demand.",
    "multi-node": "cannot join several nodes into one learner.",
}
_OF_A_HEAD = "enabled", "open_ports", "autodown"
_OF_A_CONTROLLER = "enabled", "host_controllers", "autodown"
_LARGE_CLOUDS = "aws", "gcp", "azure"


def usable(clouds: set[str], on_demand: bool) -> set[str]:
    """The clouds that can run a learner."""
    features = ["autodown"] if on_demand else ["autodown", "spot_instance"]
    wanted = [(cloud, feature) for cloud in clouds for feature in features]
    return clouds - {cloud for cloud, _ in call("lacking", wanted)}


def _first_able(preferred: list[str], features: tuple[str, ...], what: str) -> str:
    """The first of these places that has the features, or else another enabled cloud."""
    others = sorted(call("enabled"), key=lambda cloud: cloud not in _LARGE_CLOUDS)
    places = [place for place in (*preferred, *others) if cloud_of(place) not in MARKETPLACES]
    wanted = [(cloud_of(place), feature) for place in places for feature in features]
    unable = {cloud for cloud, _ in call("lacking", wanted)}
    for place in places:
        if cloud_of(place) not in unable:
            return place
    raise SkerryError(
        f"None of your clouds can hold {what}. Enable one such as AWS or GCP with `sky check`. "
        "Or rent the GPUs yourself, and launch with --on ssh."
    )


def place_for_head(request: Request) -> str:
    """Beside the first learner whose cloud can hold it and the controller."""
    preferred = [infra_of(machines) for machines in request.learners]
    return _first_able(preferred, (*_OF_A_HEAD, *_OF_A_CONTROLLER), "the head")


def place_for_controller(request: Request) -> str:
    preferred = [*filter(None, [request.head]), *map(infra_of, request.learners)]
    return _first_able(preferred, _OF_A_CONTROLLER, "SkyPilot's controller")


def require_features(request: Request) -> None:
    wanted = [(cloud_of(request.head), feature) for feature in _OF_A_HEAD] if request.head else []
    for machines in request.learners:
        features = ["enabled", "autodown"]
        features += [] if request.on_demand else ["spot_instance"]
        features += ["multi-node"] if machines.nodes > 1 else []
        wanted += [(str(machines.cloud), feature) for feature in features]
    for cloud, feature in call("lacking", wanted):
        raise SkerryError(f"{cloud} {_LACKS[feature]}")


def require_rentable(request: Request, controller: str, with_head: bool) -> None:
    """Asks the optimizer and the quotas, and whether the controller will have each login."""
    needs = {str(machines): learner_resources(request, machines) for machines in request.learners}
    if with_head:
        needs[f"the head in {request.head}"] = head_resources(request)
    for what, obstacle in zip(needs, call("obstacles", list(needs.values())), strict=True):
        if obstacle:
            raise SkerryError(f"SkyPilot cannot rent {what}: {obstacle}")
    clouds = sorted({cloud_of(resources["infra"]) for resources in needs.values()})
    for cloud, login in call("logins", clouds).items():
        has_learners = any(machines.cloud == cloud for machines in request.learners)
        if has_learners and not login["has_files"] and cloud != cloud_of(controller):
            raise SkerryError(
                f"Your login for {cloud} is in no file, as with SSO or variables, so it does not "
                f"reach SkyPilot's controller in {controller}. Pass --head {cloud}, or save a key."
            )
        if login["has_files"] and login["can_expire"]:
            log.warning(
                "The machines get a copy of your login for %s. If that expires in mid-run, the "
                "export may fail, and no lost learner is replaced. A service account's key lasts.",
                cloud,
            )
