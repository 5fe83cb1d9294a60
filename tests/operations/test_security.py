"""Every way into a coordinator, tried with what it must refuse, beside a job that goes on."""

import os
import ssl
from datetime import timedelta
from pathlib import Path

import pytest

from muster import torchft
from rig import LONG_HEARTBEAT, TOKEN, Authority, assert_refused, await_members, connect, fetch
from watched import eventually

BEARER = f"Bearer {TOKEN}"


def start_job(rig, address, *flags):
    rig.serve(address, LONG_HEARTBEAT, *flags)
    workers = [rig.by_hand(address, rank, 2) for rank in range(2)]
    await_members(workers[0], 2)
    return workers


def assert_undisturbed(rig, address, workers):
    assert rig.status(address)["quorum"] == 1
    assert rig.finish(*workers) == [0, 1]


def test_a_wrong_or_missing_token(rig):
    address = rig.new_address()
    workers = start_job(rig, address)
    for token in ("", TOKEN[:-1]):
        assert_refused(rig, address, "the token is wrong or missing", MUSTER_TOKEN=token)
    with pytest.raises(RuntimeError, match="--allow"):
        torchft.LighthouseClient(address, timedelta(seconds=100)).heartbeat("stranger")

    for path in ("/", "/dashboard", "/status.json", "/metrics"):
        for headers in ({"Authorization": "Bearer guess"}, {"Host": "rebound.invalid"}):
            status, text = fetch(address, path, **headers)
            assert (status, "MUSTER_TOKEN" in text) == (401, True)
        assert fetch(address, path, Host="elsewhere.invalid", Authorization=BEARER)[0] == 200
    for headers in ({}, {"Authorization": "Bearer guess"}):
        assert fetch(address, "/drain?rank=1", "POST", **headers)[0] == 401
    for path, method in (("/status", "GET"), ("/replica/x/kill", "POST")):
        assert fetch(address, path, method, Authorization="Bearer guess")[0] == 403
    assert_undisturbed(rig, address, workers)


def test_the_kernel_watches_for_a_lost_host_but_only_after_the_heartbeat_timeout(rig):
    address = rig.new_address()
    rig.serve(address, "--heartbeat-timeout=1h", "--nodes=1")
    port = f":{int(address.split(':')[1]):04X}"

    def keepalive_seconds():
        for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
            _, local, _, _, _, timer, *_ = line.split()
            if local.endswith(port) and timer.startswith("02:"):
                return int(timer[3:], 16) / os.sysconf("SC_CLK_TCK")
        return None

    with connect(address):
        assert 3500 < eventually(keepalive_seconds, "the connection has the timer") <= 3660


def test_an_allowed_range_gets_the_lighthouses_page_without_the_token(rig):
    address = rig.new_address()
    rig.serve(address, "--allow=127.0.0.0/8").await_log("listening")
    remote = {"Host": "elsewhere.invalid"}
    status, text = fetch(address, "/", **remote)
    assert (status, "Lighthouse" in text) == (200, True)
    for path in ("/dashboard", "/status.json", "/metrics"):
        assert fetch(address, path, **remote)[0] == 401
    assert fetch(address, "/", Authorization="Bearer guess", **remote)[0] == 401


@pytest.mark.parametrize("token", [TOKEN, ""])
def test_another_site_changes_nothing(rig, token):
    rig.variables["MUSTER_TOKEN"] = token
    address = rig.new_address()
    workers = start_job(rig, address)
    shown = {"Authorization": BEARER} if token else {}
    for headers in [
        {"Origin": "http://other.invalid"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Sec_Fetch_Site": "same-site"},
    ]:
        assert fetch(address, "/drain?rank=1", "POST", **shown, **headers)[0] == 403
    rebound = {"Host": "rebound.invalid", "Origin": "http://rebound.invalid"}
    assert fetch(address, "/drain?rank=1", "POST", **rebound)[0] in (401, 403)
    assert fetch(address, "/drain?rank=1", **shown)[0] == 405
    assert fetch(address, "/drain?rank=x", "POST", **shown)[0] == 400
    assert not any(member["draining"] for member in rig.status(address)["members"])

    own = {"Origin": f"http://{address}", "Sec_Fetch_Site": "same-origin"}
    assert fetch(address, "/drain?rank=1", "POST", **shown, **own) == (200, "Draining rank 1.\n")
    assert workers[1].wait() == 0
    assert rig.finish(workers[0]) == [0]


def identity(pair):
    return {"MUSTER_TLS_CERT": pair[0], "MUSTER_TLS_KEY": pair[1]}


def https(authority, pair=None):
    context = ssl.create_default_context(cafile=authority.certificate)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if pair:
        context.load_cert_chain(*pair)
    return context


def test_a_bad_certificate(rig):
    ours, theirs = Authority(rig.folder, "ours"), Authority(rig.folder, "theirs")
    certificate, key = ours.sign("server")
    good, forged, expired = ours.sign("good"), theirs.sign("forged"), ours.sign("old", days=-1)
    rig.variables |= {"MUSTER_TLS_CA": ours.certificate, **identity(good)}
    address = rig.new_address()
    flags = ("--tls-cert", certificate, "--tls-key", key, "--tls-client-ca", ours.certificate)
    workers = start_job(rig, address, *flags)

    for message, variables in [
        ("requires TLS; set MUSTER_TLS_CA", {"MUSTER_TLS_CA": ""}),
        ("requires a client certificate", identity(("", ""))),
        ("(unable to get local issuer certificate)", identity(forged)),
        ("(certificate has expired)", identity(expired)),
        ("not signed by MUSTER_TLS_CA", {"MUSTER_TLS_CA": theirs.certificate}),
        ('certificate is not for "other"', {"MUSTER_TLS_SERVER_NAME": "other"}),
        ("the token is wrong", {"MUSTER_TOKEN": "guess"}),
    ]:
        assert_refused(rig, address, message, **variables)

    for path, method in (("/status.json", "GET"), ("/status", "GET"), ("/drain?rank=1", "POST")):
        for tls, message in [
            (None, "use https://"),
            (https(ours), "requires a client certificate"),
            (https(ours, expired), "has expired"),
            (https(ours, forged), "certificate"),
        ]:
            status, text = fetch(address, path, method, tls, Authorization=BEARER)
            assert (status, message in text) == (403, True), text
    assert fetch(address, "/metrics", tls=https(ours, good))[0] == 200
    assert fetch(address, "/healthz") == (200, "ok\n")
    assert_undisturbed(rig, address, workers)


def test_hosts_and_a_rank_that_hosts_the_coordinator_speak_tls(rig):
    authority = Authority(rig.folder, "authority")
    shared = {"MUSTER_TLS_CA": authority.certificate, "MUSTER_TLS_CLIENT_CA": authority.certificate}
    rig.variables |= {
        **shared,
        **identity(authority.sign("job", "DNS:job")),
        "MUSTER_TLS_SERVER_NAME": "job",
    }
    address = rig.new_address()
    hosts = rig.hosts(2, address, LONG_HEARTBEAT, workers=1)
    await_members(hosts[1], 2)
    assert "requires TLS" in rig.ask("status", address, MUSTER_TLS_CA="")[2]
    assert rig.finish(*hosts) == [0, 1]
    assert rig.finish(rig.muster("run", "-n2", LONG_HEARTBEAT, *rig.worker)) == [0, 1]
    address = rig.new_address()
    ranks = [rig.by_hand(address, rank, 2, MUSTER_HOSTING="hosted") for rank in range(2)]
    assert rig.finish(*ranks) == [0, 1]


def test_files_that_will_not_do_are_named(rig):
    authority = Authority(rig.folder, "authority")
    (certificate, key), (_, other_key) = authority.sign("one"), authority.sign("other")
    for flags, message in [
        (["--tls-cert", certificate], "--tls-cert and MUSTER_TLS_KEY need each other"),
        (["--tls-cert", key, "--tls-key", key], "holds no certificate"),
        (["--tls-cert", certificate, "--tls-key", certificate], "holds no private key"),
        (["--tls-cert", certificate, "--tls-key", other_key], "is not the key of"),
        (["--tls-cert", "absent", "--tls-key", key], '--tls-cert: "absent" cannot be read'),
        (["--tls-client-ca", certificate], "--tls-client-ca needs"),
        (["--allow-only"], "--allow-only needs --allow"),
    ]:
        code, _, err = rig.ask("serve", "--bind=127.0.0.1:0", *flags)
        assert (code, message in err) == (2, True), err

    code, _, err = rig.ask(
        "run", "-n1", "--bind=127.0.0.1:0", "true", **identity((certificate, key))
    )
    assert (code, "need MUSTER_TLS_CA" in err) == (2, True), err

    for path in (certificate, key, authority.certificate):  # As Windows saves them.
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    secure, plain = rig.new_address(), rig.new_address()
    rig.serve(secure, "--tls-cert", certificate, "--tls-key", key)
    rig.serve(plain)
    assert rig.ask("status", secure, MUSTER_TLS_CA=authority.certificate)[0] == 0
    for _ in range(20):  # Each hello has other random bytes.
        _, _, err = rig.ask("status", plain, MUSTER_TLS_CA=authority.certificate)
        assert "has no certificate" in err
    assert rig.ask("status", secure, MUSTER_TLS_CA="absent")[0] == 2
