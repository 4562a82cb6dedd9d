"""A learner and a head on machines where `https_proxy` names a real squid."""

import dataclasses
import tempfile
from pathlib import Path

import pytest

from skerry.common.errors import SkerryError
from skerry.common.protocol.channel import status_at
from skerry.common.protocol.join import load_join
from testbed.harness import call, wait_for
from tests.support.servers import free_port, required

CONFIGURATION = """
http_port 127.0.0.1:{port}
acl allowed port 443
http_access allow CONNECT allowed
http_access deny all
hosts_file {hosts}
dns_nameservers 127.0.0.1
visible_hostname test
pid_filename none
pinger_enable off
access_log none
cache_log /dev/null
"""


@pytest.fixture
def squid(cluster, monkeypatch, tmp_path):
    """As it is by default, it lets only port 443 through. It alone knows head.test."""
    port = free_port()
    hosts = Path(cluster.enter_context(tempfile.TemporaryDirectory())) / "hosts"
    hosts.write_text("127.0.0.1 head.test\n")
    hosts.parent.chmod(0o755)  # It runs as a user of its own.
    (tmp_path / "squid.conf").write_text(CONFIGURATION.format(port=port, hosts=hosts))
    cluster.spawn("squid", [required("squid"), "-N", "-d1", "-f", tmp_path / "squid.conf"])
    wait_for(lambda: "Accepting HTTP" in (tmp_path / "squid.log").read_text(), 30)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{port}")


def test_a_learner_trains_through_the_proxy_and_the_head_reaches_itself(cluster, squid):
    cluster.start("--listen=127.0.0.1:443", "--advertise=head.test:443", train={"max_rounds": 12})
    cluster.toy("a", "--size=2000000").succeeds(60)
    assert cluster.status()["live"] and [it["cause"] for it in cluster.events("leave")] == [
        "finished"
    ]


def test_a_port_that_the_proxy_refuses_is_named_or_reached_without_it(cluster, squid):
    join = load_join(cluster.start("--listen=0.0.0.0:7000", "--advertise=head.test:7000").join)
    with pytest.raises(SkerryError, match=r"https_proxy.*403"):
        status_at(join)
    call("ip", "address", "add", "192.0.2.1/32", "dev", "lo")
    assert status_at(dataclasses.replace(join, address="192.0.2.1:7000")).live
