"""Every way into a coordinator, tried with what it must refuse, beside a job that goes on."""

import base64
import os
import signal
import socket
import ssl
from datetime import timedelta
from pathlib import Path

import pytest

from muster import torchft
from rig import (
    BEARER,
    LONG_HEARTBEAT,
    TOKEN,
    Authority,
    assert_refused,
    await_members,
    connect,
    fetch,
    kill_worker,
    page_key,
)
from watched import TIMEOUT, eventually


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
    assert_refused(rig, address, "the token is wrong", MUSTER_TOKEN=TOKEN[:-1])
    assert_refused(rig, address, "the token is wrong", MUSTER_TOKEN="-", MUSTER_ENCRYPTION="always")
    assert rig.by_hand(address, 1, 2, MUSTER_TOKEN="").wait() == 1
    with pytest.raises(RuntimeError, match="--allow"):
        torchft.LighthouseClient(address, timedelta(seconds=100)).heartbeat("stranger")

    login = base64.b64encode(f"anyone:{page_key()}".encode()).decode()
    wrong = [{}, {"Authorization": BEARER[:-1]}, {"Authorization": f"Bearer {TOKEN}"}]
    for path in ("/", "/dashboard", "/status.json", "/metrics", "/status"):
        for headers in wrong:
            status, text = fetch(address, path, **headers)
            assert (status, "muster dashboard --key" in text) == (401, True)
        for shown in (BEARER, f"basic  {login}"):
            assert fetch(address, path, Host="elsewhere.invalid", Authorization=shown)[0] == 200
    for path in ("/drain?rank=1", "/replica/x/kill"):
        assert [fetch(address, path, "POST", **headers)[0] for headers in wrong] == [401] * 3
    assert_undisturbed(rig, address, workers)


def test_with_no_token_the_users_own_keeps_out_whoever_has_another_home(rig):
    home, other = rig.folder / "home", rig.folder / "other"
    for folder in (home, other):
        folder.mkdir()
    rig.variables = {"HOME": home}
    address = rig.new_address()
    workers = start_job(rig, address)
    stranger = rig.by_hand(address, 1, 2, HOME=other)
    assert (stranger.wait(), "share a home folder" in stranger.log) == (1, True)
    rig.started[0].await_log("refused a process at 127.0.0.1: the token is wrong")
    assert fetch(address, "/metrics")[0] == 401
    key = page_key((home / ".muster/token").read_text().strip())
    assert rig.ask("dashboard", "--key", address)[1] == key
    assert fetch(address, "/metrics", Authorization=f"Bearer {key}")[0] == 200
    assert rig.status(address, HOME=other, MUSTER_TOKEN_FILE=home / ".muster/token")["quorum"] == 1
    assert_undisturbed(rig, address, workers)


def test_two_jobs_that_have_only_the_users_own_token_do_not_merge(rig):
    rig.variables = {"HOME": rig.folder}
    address = rig.new_address()
    first, leftover = rig.hosts(2, address, LONG_HEARTBEAT, workers=1)
    await_members(leftover, 2)
    first.kill()
    place = ("--nnodes=2", LONG_HEARTBEAT)
    other = {"workers": 1, "program": [*rig.worker, "another experiment"]}
    second = rig.host(address, *place, "--node-rank=0", **other)
    leftover.await_log("runs another command")
    second.await_log("refused a process at 127.0.0.1")
    rightful = rig.host(address, *place, "--node-rank=1", **other)
    assert second.await_record(lambda record: True, 0)["step"] == 0
    assert rig.finish(second, rightful) == [0, 1]


def test_workers_get_the_path_of_the_users_own_token_and_a_private_checkpoint_folder(rig):
    rig.variables = {"HOME": rig.folder}
    code, out, _ = rig.ask("run", "-n1", "--bind=127.0.0.1:0", "env")
    assert (code, (rig.folder / ".muster/token").read_text().strip() in out) == (0, False)

    run = rig.muster("run", "-n1", "--bind=127.0.0.1:0", LONG_HEARTBEAT, *rig.worker)
    await_members(run, 1)
    run.send(signal.SIGTERM)
    run.wait()
    (folder,) = rig.folder.glob("muster-checkpoints-*")
    assert folder.stat().st_mode & 0o077 == 0


def test_the_dashboard_command_prints_no_key_that_the_job_would_refuse(rig):
    address = rig.new_address()
    rig.serve(address)
    for flags in ([], ["--key"], ["--certificate"]):
        assert rig.ask("dashboard", *flags, address, MUSTER_TOKEN="another")[:2] == (1, "")
        assert rig.ask("dashboard", *flags, rig.new_address())[:2] == (1, "")


def test_hosts_that_cannot_share_a_token_refuse_at_the_start(rig):
    rig.variables = {"MUSTER_WORLD_SIZE": 2, "MUSTER_COORDINATOR": "elsewhere.invalid:7000"}
    replica = (rig.worker[0], "-c", "import muster; muster.Replica({})")
    run = (rig.build / "bin/muster", "run", "-n1", "--nnodes=2")
    no_home = {"HOME": rig.folder / "absent"}
    for command, variables, cause in [
        (replica, {"JOB_COMPLETION_INDEX": 1}, "under kubernetes"),
        ((*run, "true"), {"JOB_COMPLETION_INDEX": 1}, "under kubernetes"),
        (replica, {"MUSTER_RANK": 1, **no_home}, "absent"),
        ((*run, "--node-rank=1", "true"), no_home, "absent"),
        ((run[0], "serve", "--bind=0.0.0.0:0"), no_home, "absent"),
        ((run[0], "serve", "--bind=0.0.0.0:0"), {"MUSTER_TOKEN": "4242"}, "could guess"),
    ]:
        program = rig.start(*command, **variables)
        assert program.wait() != 0
        assert (cause in program.log, "MUSTER_TOKEN_FILE" in program.log) == (True, True)


def test_another_program_on_a_coordinators_port_is_shown_no_key(rig):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        squatter.settimeout(TIMEOUT)
        rig.muster("status", f"127.0.0.1:{squatter.getsockname()[1]}")
        with squatter.accept()[0] as caller:
            assert caller.recv(2) == b"\x16\x03"


def test_curl_and_prometheus_can_trust_the_certificate_of_the_token(rig):
    address = rig.new_address()
    rig.serve(address)
    context = ssl.create_default_context(cadata=rig.ask("dashboard", "--certificate")[1])
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    assert fetch(address, "/metrics", tls=context, Authorization=BEARER)[0] == 200
    other = rig.ask("dashboard", "--certificate", MUSTER_TOKEN="another")[1]
    with pytest.raises(ssl.SSLCertVerificationError):
        fetch(address, "/healthz", tls=ssl.create_default_context(cadata=other))


def test_a_worker_heals_over_tls(rig):
    rig.variables |= {"MUSTER_ENCRYPTION": "always", "MUSTER_TRANSPORT": "tcp"}
    hosts = rig.hosts(2, rig.new_address(), LONG_HEARTBEAT)
    kill_worker(hosts[1], 4, 3)
    assert rig.finish(*hosts) == [0, 1, 2, 3]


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
    assert fetch(address, "/", Host="rebound.invalid")[0] == 401
    status, text = fetch(address, "/")
    assert (status, "Lighthouse" in text) == (200, True)
    for path in ("/dashboard", "/status.json", "/metrics"):
        assert fetch(address, path)[0] == 401
    assert fetch(address, "/", Authorization="Bearer guess")[0] == 401


def test_another_site_changes_nothing(rig):
    address = rig.new_address()
    workers = start_job(rig, address)
    shown = {"Authorization": BEARER}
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
        ("requires TLS; set MUSTER_TLS_CA", {"MUSTER_TLS_CA": "", "MUSTER_ENCRYPTION": "always"}),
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
    assert fetch(address, "/metrics", tls=https(ours, good), Authorization=BEARER)[0] == 200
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
    _, _, err = rig.ask("status", plain, MUSTER_TLS_CA=authority.certificate)
    assert "was given no certificate" in err
    assert rig.ask("status", secure, MUSTER_TLS_CA="absent")[0] == 2
