"""Bulk data over several connections, and the downloads of a learner that is still loading."""

import contextlib
import hashlib
import os

import grpc
import numpy as np
import pytest

from skerry.common.errors import RetryableError
from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol import slabs, wire
from skerry.common.protocol.join import load_join
from skerry.common.protocol.messages import Push
from skerry.common.tensors import codec
from skerry.common.tensors.codec import Payload
from skerry.learner.client import bootstrap, transfers
from skerry.learner.client.link import Link
from skerry.learner.core.replica import Usage
from skerry.syncer.storage import recovery
from skerry.syncer.storage.disk import Disk
from testbed.harness import wait_for
from testbed.toy import Toy

LARGE = 1_500_000


def published(cluster):
    return [it.published for it in recovery.recover(Disk(cluster.directory.path)).fragments]


def loading_link(cluster, address=None):
    join = load_join(cluster.join, address)
    description = bootstrap.describe(join)
    link = Link(join, description, description.spec, "early")
    cluster.callback(link.close)
    return link


@pytest.mark.parametrize(
    ("name", "size"),
    [("fp32", LARGE), pytest.param("int2", 9_000_000, marks=pytest.mark.long), ("sparse", 999)],
)
def test_learners_end_on_the_syncers_bits_through_cut_lanes(cluster, toy, proxy, name, size):
    sync = {"codec": name, "fragments": 1, "interval_steps": 2, "channels": 3}
    cluster.start("--wait-for=2", sync=sync, train={"max_rounds": 12})
    relay = proxy()
    learners = toy("a", model=Toy(size)), toy("b", model=Toy(size, 1), syncer=relay.address)
    cluster.await_rounds(2, pushed_by="b")
    assert (relay.connections >= 4) if size > 999 else (relay.connections <= 6)
    relay.cut_all()
    for learner in learners:
        anchor = learner.finish().fleet._weights.anchors[0].values.numpy()
        assert anchor.tobytes() == published(cluster)[0].tobytes()
    assert len(cluster.events("join")) == 2


def test_a_push_counts_only_when_every_slab_has_arrived(cluster, toy):
    cluster.start(sync={"codec": "fp32", "fragments": 1, "interval_steps": 2})
    first = toy("a", model=Toy(LARGE))
    cluster.await_rounds(1)
    first.leave()
    link = loading_link(cluster)
    connection = wait_for(lambda: link._replica.connection)
    payload = Payload.exact(np.zeros_like(published(cluster)[0]))
    push = Push(0, 1, cluster.status()["global_step"], "fp32", 1, 1, 0, False)

    def send(*indexes):
        frames = [pb.UploadFrame(slab=slabs.pack(payload, index)) for index in indexes]
        head = wire.wrap(pb.UploadFrame, push, connection=connection)
        link._channel.stub.Upload(iter([head, *frames]))

    send(5, 0, 0, 1), send(2, 3, 1)
    assert cluster.state_of("early")["unmerged_steps"] == 0
    send(4)
    wait_for(lambda: link._replica._directive.received == (1,))
    with pytest.raises(grpc.RpcError, match="at most 32 lanes"):
        next(link._channel.stub.Fetch(pb.FetchRequest(connection=connection, lanes=33)))


@pytest.mark.parametrize("holds", [True, False])
def test_a_joiner_downloads_while_it_loads_and_only_what_it_lacks(cluster, toy, holds):
    cluster.start(sync={"fragments": 1, "interval_steps": 10**6})
    first = toy("a", model=Toy(LARGE))
    wait_for(lambda: first.steps)
    first.leave()
    link, before = loading_link(cluster), cluster.status()["bytes"]
    fragment = link._replica._fragments[0]
    wait_for(lambda: fragment.newest == 1)
    assert cluster.state_of("early")["state"] == "joining"
    link.loaded([holds], lambda size: np.empty(size, np.uint8))
    wait_for(lambda: fragment.newest == 1)
    ((update, values),) = fragment.inbox
    assert update.whole != holds
    assert (cluster.status()["bytes"]["join_down"] == before["join_down"]) == holds
    if not holds:
        assert codec.decode(values).tobytes() == published(cluster)[0].tobytes()
    link.abandon()
    assert cluster.state_of("early")["state"] == "left"


def test_a_file_download_goes_on_where_it_broke_off(cluster, model, proxy, tmp_path):
    content = os.urandom(24_000_001)
    (tmp_path / "rows.txt").write_bytes(content)
    cluster.start(model={"name": str(model)}, data={"path": "rows.txt"})
    relay = proxy()
    join, relay.cut_after = load_join(cluster.join, relay.address), 20_000_000
    with (tmp_path / "copy").open("wb") as target:
        digest = hashlib.sha256(content).hexdigest()
        download = transfers.Download(digest, len(content), target.fileno())
        with contextlib.closing(transfers.Channels(join, 3)) as it, pytest.raises(grpc.RpcError):
            download.attempt(it)
        relay.cut_after, relay.bytes["down"] = None, 0
        with contextlib.closing(transfers.Channels(join, 3)) as channels:
            download.attempt(channels)
    assert (tmp_path / "copy").read_bytes() == content
    assert relay.bytes["down"] < len(content)


def test_a_transfer_that_meets_a_closed_channel_is_tried_again(cluster, toy):
    def once(channels, *_):
        monkeypatch.undo()
        channels.close()
        raise ValueError("Cannot invoke RPC: Channel closed!")

    cluster.start(train={"max_rounds": 4})
    monkeypatch = cluster.enter_context(pytest.MonkeyPatch.context())
    monkeypatch.setattr(transfers, "upload", once)
    toy("a").finish()
    assert transfers.upload is not once and len(cluster.events("join")) == 1


def test_a_report_that_cannot_be_sent_stops_the_learner_and_names_the_cause(cluster, toy):
    cluster.start()
    first = toy("a")
    cluster.await_rounds(1)
    first.leave()
    link = loading_link(cluster)
    link._replica.usage = Usage(peak_memory="much")
    wait_for(lambda: link._failure, 20)
    with pytest.raises(RetryableError, match="The link to the syncer broke: TypeError"):
        link.next_plan(False, None, None)


def test_on_a_long_link_a_round_takes_two_trips_and_all_fragments_are_in_flight(
    cluster, toy, proxy
):
    """Five trips, one after another for each fragment, would take over 20 steps."""
    cluster.start(sync={"interval_steps": "auto"})
    relay = proxy()
    learner = toy("far", syncer=relay.address, step_seconds=0.25)
    relay.delay = 0.25
    cluster.await_rounds(16)
    fragments = learner.fleet._link._replica._fragments
    wait_for(lambda: sum(bool(it.fetch and it.fetch.wait) for it in fragments) >= 3)
    assert cluster.state_of("far")["round_trip_seconds"] >= 0.5
    assert min(it["pushes"][0]["new_steps"] for it in cluster.events("round")[12:]) <= 4
