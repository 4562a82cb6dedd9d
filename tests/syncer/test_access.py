"""TLS, tokens and limits."""

import contextlib
import dataclasses
import json
import shutil
import stat

import grpc
import pytest

from skerry.common import documents
from skerry.common.config.run import File, Run, Spec
from skerry.common.errors import SkerryError
from skerry.common.protocol import credentials, wire
from skerry.common.protocol import skerry_pb2 as pb
from skerry.common.protocol.channel import Channel
from skerry.common.protocol.join import load_join
from skerry.common.tensors import layout
from skerry.learner import connect
from skerry.learner.client import bootstrap
from testbed.harness import LEARNER, call, contents, refusal
from testbed.toy import Toy


def every_call(stub):
    return [
        lambda: list(stub.Describe(pb.DescribeRequest(protocol=1))),
        lambda: list(stub.ReadFile(pb.FileRequest())),
        lambda: stub.Create(iter([pb.Chunk()])),
        lambda: list(stub.Session(iter([pb.LearnerMessage()]))),
        lambda: stub.Upload(iter([pb.UploadFrame()])),
        lambda: list(stub.Fetch(pb.FetchRequest())),
        lambda: list(stub.Status(pb.Empty())),
        lambda: list(stub.Copy(pb.Empty())),
        lambda: stub.Rollback(pb.RollbackRequest()),
        lambda: stub.Steer(pb.Order(action=pb.Order.FINISH)),
    ]


def test_a_stranger_is_told_why_and_changes_nothing(cluster, tmp_path):
    cluster.start()
    join, before = load_join(cluster.join), contents(cluster.directory.path)
    other_certificate = credentials.obtain(tmp_path / "none", None).root
    for change, message in (
        ({"token": ""}, "the token is missing"),
        ({"token": "guess"}, "the token is wrong"),
        ({"certificate": other_certificate}, "does not have the certificate in the join file"),
    ):
        wrong = dataclasses.replace(join, **change)
        wrong.write(tmp_path / "wrong.json")
        assert message in refusal(*LEARNER, "--join", tmp_path / "wrong.json")
        with contextlib.closing(Channel(wrong)) as channel:
            calls = every_call(channel.stub)
            assert len(calls) == len(pb.DESCRIPTOR.services_by_name["Syncer"].methods)
            for attempt in calls:
                with pytest.raises(SkerryError, match=message), channel.explained():
                    attempt()
    with grpc.insecure_channel(join.address) as plain, pytest.raises(grpc.RpcError):
        plain.unary_unary("/skerry.v1.Syncer/Rollback")(b"", timeout=5)
    assert contents(cluster.directory.path) == before


def test_secrets_stay_in_private_files_and_admin_calls_need_their_own(cluster, toy, monkeypatch):
    cluster.start(train={"max_tokens": 300})
    monkeypatch.setenv("SKERRY_JOIN", cluster.join.read_text())
    with connect(Toy()) as fleet:
        fleet.step(tokens=1)
    channel = cluster.enter_context(contextlib.closing(Channel(load_join(None))))
    with pytest.raises(SkerryError, match=r"admin\.json"), channel.explained():
        channel.stub.Rollback(pb.RollbackRequest())
    toy("a").finish()
    stored = json.loads(cluster.directory.credentials_file.read_text())
    secrets = [stored[key].encode() for key in ("token", "admin_token")]
    files = contents(cluster.folder) | {"status": json.dumps(cluster.status()).encode()}
    holders = [path for path, data in files.items() if any(it in data for it in secrets)]
    assert sorted(path.name for path in holders) == ["admin.json", "credentials.json", "join.json"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}
    assert secrets[1] not in cluster.join.read_bytes() and stored["token"] not in repr(
        load_join(None)
    )


def test_the_advertised_address_goes_in_the_join_file_and_a_flag_overrides_it(cluster):
    cluster.start("--listen=127.0.0.1:0", "--advertise=head.invalid:7000")
    assert cluster.address == "head.invalid:7000"
    with connect(Toy(), cluster.join, syncer=load_join(cluster.directory.admin_file).address):
        assert cluster.status()["learners"]


def test_an_unreachable_syncer_is_named(cluster):
    cluster.start().syncer.kill()
    message = refusal(*LEARNER, "--join", cluster.join, "--connect-timeout=1", code=75)
    assert f"Cannot reach the syncer at {cluster.address}: Connection refused" in message


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("names_authority", [False, True])
def test_your_own_certificate(cluster, tmp_path, names_authority):
    new = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    call(*new, "-subj", "/CN=authority", "-keyout", "ca.key", "-out", "ca.pem", cwd=tmp_path)
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "subjectAltName=DNS:*.example.test"]
    call(*new, *signed, "-subj", "/CN=head", "-keyout", "own.key", "-out", "own.pem", cwd=tmp_path)
    cluster.write_recipe()
    flags = [f"--tls-cert={tmp_path}/own.pem"] + [f"--tls-ca={tmp_path}/ca.pem"] * names_authority
    assert "is not the key" in refusal(
        *cluster.syncer_command, *flags, f"--tls-key={tmp_path}/ca.key"
    )
    cluster.start(*flags, f"--tls-key={tmp_path}/own.key")
    trusted = tmp_path / ("ca.pem" if names_authority else "own.pem")
    assert load_join(cluster.join).certificate == trusted.read_text()
    assert bootstrap.describe(load_join(cluster.join), 0).run.recipe.task == "custom"


def test_input_past_a_limit_is_refused_before_it_is_allocated(cluster):
    cluster.start()
    huge = Spec(layout.split([layout.TensorSpec("w", (10**7, 10**7))], 4), ("",) * 4)
    with contextlib.closing(Channel(load_join(cluster.join))) as channel:
        for chunks, message in (
            (wire.to_chunks(documents.dump(huge)), "Use a larger head"),
            (wire.to_chunks(bytes(wire.MAX_DOCUMENT_BYTES + 1)), "longer than its limit"),
            (wire.to_chunks(b"[" * 100_000), "layout is damaged"),
            ([pb.Chunk(data=bytes(wire.CHUNK_BYTES + 1))], "a chunk must hold"),
        ):
            with pytest.raises(SkerryError, match=message), channel.explained():
                channel.stub.Create(iter(chunks))
        with pytest.raises(grpc.RpcError, match="larger than max"):
            channel.stub.Create(iter([pb.Chunk(data=bytes(wire.MAX_MESSAGE_BYTES + 1))]))
        with pytest.raises(SkerryError, match="speaks protocol 1, not 99"):
            channel.document(channel.stub.Describe(pb.DescribeRequest(protocol=99)))
        with pytest.raises(SkerryError, match="not one of this run's"):
            channel.document(channel.stub.ReadFile(pb.FileRequest(sha256="credentials.json")))
    with connect(Toy(), cluster.join):
        assert cluster.status()["trainable_params"] == 1015


def test_a_listed_file_cannot_leave_the_cache():
    run = Run("fleet", "id", None, (File("data", "/nowhere", "../../escaped", 1, "0"),))
    with pytest.raises(SkerryError, match="unusable name"):
        bootstrap.local_files(run, "data", None)
