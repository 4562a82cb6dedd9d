"""Starts and stops the syncer. A start that is refused changes nothing in the run."""

import asyncio
import contextlib
import logging
import signal
import socket
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from skerry.common.config.pinning import new_run
from skerry.common.config.recipe import Recipe
from skerry.common.config.run import Run
from skerry.common.config.run_dir import RunDir
from skerry.common.errors import SkerryError
from skerry.common.protocol import credentials, skerry_pb2_grpc, wire
from skerry.common.protocol.credentials import Credentials, OwnCertificate
from skerry.common.protocol.join import load_join, split_address
from skerry.common.protocol.proxy import is_loopback
from skerry.common.status import Status
from skerry.syncer import offline
from skerry.syncer.mirror.remote import Remote
from skerry.syncer.monitoring import dashboard, trackers, web
from skerry.syncer.monitoring.history import History
from skerry.syncer.storage import recovery
from skerry.syncer.storage.disk import Disk
from skerry.syncer.storage.recovery import Recovered
from .host import Host
from .service import Service

log = logging.getLogger(__name__)

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}
_SERVICE = "skerry.v1.Syncer"


@dataclass(frozen=True)
class Options:
    listen: str | None = None
    advertise: str | None = None
    http: str | None = None
    certificate: OwnCertificate | None = None
    wait_for: int = 1


def serve(recipe: Recipe, directory: RunDir, options: Options) -> None:
    """Serve until SIGTERM or SIGINT."""
    run = new_run("fleet", recipe)
    with directory.locked():
        run, stored = resume(run, directory)
        secret = credentials.obtain(directory.credentials_file, options.certificate)
        asyncio.run(_serve(run, directory, secret, options, stored))


def resume(run: Run, directory: RunDir) -> tuple[Run, Status | None]:
    """The run to serve, and its status if a learner has created it. Refuses an unfit recipe."""
    trackers.require_packages(run.recipe)
    if run.recipe.mirror.url:
        Remote(run.recipe.mirror.url)
    if found := recovery.recover(Disk(directory.path), tensors=False):
        _require_room_for_leases(run, found)
    # Until then there is nothing that a new recipe could misfit.
    if found or (directory.run_file.exists() and directory.read().kind != run.kind):
        run = directory.continuation(run)
    return run, offline.status_from(run, found) if found else None


def _require_room_for_leases(run: Run, found: Recovered) -> None:
    ledger, total = found.state.ledger, found.state.budgeted(run.recipe).total_rows(found.spec.rows)
    if total is not None and total < ledger.next_row:
        raise SkerryError(
            f"The recipe no longer fits this run: train.epochs allows {total} rows, and "
            f"{ledger.next_row} are leased already. Restore it, or use a new run directory."
        )


async def _serve(
    run: Run, directory: RunDir, secret: Credentials, options: Options, stored: Status | None
) -> None:
    loop = asyncio.get_running_loop()
    host = Host(run, directory, options.wait_for, stored)
    if host.mirror:
        await asyncio.to_thread(host.mirror.require_own)
    server = grpc.aio.server(options=wire.SERVER_OPTIONS)
    skerry_pb2_grpc.add_SyncerServicer_to_server(Service(host, secret), server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    bound_host, port = _bind(server, directory, secret, options)
    advertised = _advertised(options.advertise, bound_host, port)

    async def current_status() -> Status:
        return host.status()

    def ask() -> Status:
        return asyncio.run_coroutine_threadsafe(current_status(), loop).result()

    title = run.recipe.log.name or directory.path.resolve().name
    is_private = is_loopback(split_address(advertised, "--advertise")[0])
    joining = dashboard.Joining(dashboard.join_command(directory.join_file, run.recipe), is_private)
    site = web.Site(title, secret.token, ask, History(directory.events_file), joining)
    pages = web.serve(options.http, site)
    log.info("The dashboard is at http://%s:%s/", *pages.server_address[:2])
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, host.end)
    if stored:
        await host.open()
    following = trackers.Trackers(run, directory, ask)
    try:
        await checks.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await server.start()
        directory.write(run)
        secret.write(directory.credentials_file)
        local = f"{_LOOPBACK_OF.get(bound_host, bound_host)}:{port}"
        secret.join(local, admin=True).write(directory.admin_file)
        secret.join(advertised).write(directory.join_file)
        site.ready.set()
        if host.mirror:
            host.mirror.start(lambda error: loop.call_soon_threadsafe(host.fail, error))
        log.info("Listening on %s:%d. Learners join with %s", bound_host, port, directory.join_file)
        if is_loopback(bound_host) and not options.advertise:
            log.info("Only this machine can connect. For others, pass --advertise HOST:PORT.")
        await host.ended
    finally:
        site.ready.clear()
        await checks.enter_graceful_shutdown()
        await host.close()
        await server.stop(grace=0.2)
        await asyncio.to_thread(following.close)
        if host.mirror:
            await asyncio.to_thread(host.mirror.close)


def _bind(
    server: grpc.aio.Server, directory: RunDir, secret: Credentials, options: Options
) -> tuple[str, int]:
    if options.listen:
        host, port = split_address(options.listen, "--listen")
    elif options.advertise:
        name, port = split_address(options.advertise, "--advertise")
        host = name if is_loopback(name) else "[::]" if ":" in name else "0.0.0.0"
    else:
        host, port = "127.0.0.1", 0
    # Running learners know only the old port, so a restart takes it again if it can.
    candidates = [port]
    if not port and directory.admin_file.exists():
        candidates.insert(
            0, split_address(load_join(directory.admin_file).address, "admin.json")[1]
        )
    tls = grpc.ssl_server_credentials([(secret.key.encode(), secret.chain.encode())])
    for candidate in candidates:
        with contextlib.suppress(RuntimeError):
            return host, server.add_secure_port(f"{host}:{candidate}", tls)
    raise SkerryError(
        f"Cannot listen on {host}:{port}: the port is in use, or the address is not this machine's."
    )


def _advertised(advertise: str | None, bound_host: str, port: int) -> str:
    if advertise is None:
        return f"{socket.gethostname() if bound_host in _LOOPBACK_OF else bound_host}:{port}"
    if ":" not in advertise.rpartition("]")[2]:
        advertise = f"{advertise}:{port}"
    name, given = split_address(advertise, "--advertise")
    return f"{name}:{given or port}"
