"""The dashboard in headless Chromium, the metrics in promtool, and completion in zsh and fish."""

import os
import re
import ssl
import subprocess
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from rig import BEARER, LONG_HEARTBEAT, ODD_NAME, TOKEN, await_members, fetch, page_key
from watched import eventually


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, address):
        self.driver.get(f"https://{address}/")

    def element(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.driver.execute_script(script, selector)

    def await_text(self, selector, pattern):
        def look():
            return [text for text in self.texts(selector) if re.search(pattern, text)]

        return eventually(look, f"{selector} shows {pattern}")

    @contextmanager
    def held(self):
        """A refresh replaces what has changed, such as an element that has just been found."""
        self.driver.execute_async_script("window.resume = refresh; refresh = arguments[0]")
        yield
        self.driver.execute_script("refresh = resume; refresh()")

    def log_in(self, key):
        eventually(self.element("#key").is_displayed, "the page asks for the key")
        self.element("#key").clear()
        self.element("#key").send_keys(key + "\n")


@pytest.fixture(scope="module")
def page():
    options = webdriver.ChromeOptions()
    for flag in ("headless=new", "no-sandbox", "disable-gpu", "window-size=1280,1280"):
        options.add_argument(f"--{flag}")
    options.accept_insecure_certs = True  # As a person would, who has checked the address.
    # Nothing but the test's own names is looked up.
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE 10.*")
    with webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver")) as driver:
        yield Page(driver)


def check_metrics(rig, address):
    context = ssl.create_default_context(cadata=rig.ask("dashboard", "--certificate")[1])
    status, text = fetch(address, "/metrics", tls=context, Authorization=BEARER)
    assert (status, "muster_quorum_members" in text) == (200, True)
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


def test_during_a_drill(rig, hosts, page):
    address = f"{hosts[0].ip}:29510"
    flags = ("--heartbeat-timeout=10s", "--nnodes=3", "--join-timeout=10m")
    drill = ("--drill=kill", "--drill-interval=3s", "--drill-seed=1")
    (rig.folder / "slow-1").touch()
    runs = [
        rig.host(address, *flags, f"--node-rank={i}", *(drill * (i == 2)), on=hosts[i].enter)
        for i in range(3)
    ]
    await_members(runs[0], 6)
    page.open(address)
    page.log_in(TOKEN)
    assert page.driver.execute_script("return sessionStorage.length") == 0
    page.log_in(page_key("guess"))
    page.log_in(page_key())

    eventually(lambda: len(page.await_text("#recoveries li", "was back in")) >= 3, "3 recoveries")
    assert page.await_text("#recoveries li", r"restart .* quorum .* transfer .* first commit ")
    assert page.await_text("#timeline li", r"quorum \d+ starts at step")
    assert page.await_text("#members tr", r"^1h0training, straggler")
    assert page.await_text("#tiles div", r"^Goodput\d+\.\d%")
    assert page.await_text("#tiles div", r"^Steps per second[1-9]")
    assert sorted(page.texts("#hosts td:nth-child(2)")) == ["h0", "h1", "h2"]
    with page.held():
        assert len(page.element("#chart polyline").get_attribute("points").split()) > 3
    if os.environ["SCREENSHOT"]:
        page.await_text("#tiles div", "^Members6")
        page.driver.save_screenshot(os.environ["SCREENSHOT"])
    check_metrics(rig, address)

    stalled = runs[1].await_record(lambda record: record["rank"] == 2)["pid"]
    (rig.folder / "stall-2").touch()
    page.await_text("#alerts li", "waiting for rank 2, in the program's own code")
    page.element("#ask").click()
    page.await_text("#stacks div", r"^Rank 2[^,].*worker\.py")
    (rig.folder / "stall-2").unlink()
    with page.held():
        page.element("#members button[data-action=restart][data-rank='2']").click()
        page.driver.switch_to.alert.accept()
    page.await_text("#outcome", "^Restarting rank 2")
    runs[1].await_record(lambda record: record["rank"] == 2 and record["pid"] != stalled)
    with page.held():
        page.element("#filter").send_keys("3")
        page.element("#members button").click()
        page.driver.switch_to.alert.accept()
    runs[1].await_record(lambda record: (record["event"], record["rank"]) == ("left", 3), 0)

    script = "return performance.getEntriesByType('resource').map(entry => entry.name)"
    assert {url.split("/")[2] for url in page.driver.execute_script(script)} == {address}
    assert {0, 1, 2} <= set(rig.finish(*runs))
    page.await_text("#alerts li", "The coordinator does not answer")


def test_prometheus_scrapes_another_host_as_the_manual_says(rig, hosts, root):
    rig.serve("0.0.0.0:29512", on=hosts[0].enter)
    manual = (root / "docs/monitoring.md").read_text()
    settings = re.search(r"```yaml\n(scrape_configs:.*?)```", manual, re.DOTALL)[1]
    settings = "global: {scrape_interval: 1s}\n" + settings.replace("host0:29510", "h0:29512")
    (rig.folder / "prometheus.yml").write_text(settings)
    for name, flag in (("page-key", "--key"), ("muster.pem", "--certificate")):
        (rig.folder / name).write_text(rig.ask("dashboard", flag)[1] + "\n")
    address = rig.new_address()
    flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data")
    rig.start("prometheus", *flags, f"--web.listen-address={address}").await_log("ready to receive")
    query = "/api/v1/query?query=muster_leader"
    eventually(lambda: ',"1"]' in fetch(address, query)[1], "Prometheus has the metric")


def test_a_key_that_is_typed_during_a_refused_request_is_kept(rig, hosts, page):
    address = f"{hosts[0].ip}:29511"  # An origin for which the tab has no key yet.
    rig.serve(address, LONG_HEARTBEAT, on=hosts[0].enter)
    page.open(address)
    script = """
        const [key, done] = arguments;
        const earlier = call("status.json");
        byId("key").value = key;
        byId("login").requestSubmit();
        earlier.then(async (first) => done([first.status, (await call("status.json")).status]));"""
    with page.held():
        assert page.driver.execute_async_script(script, page_key()) == [401, 200]


def test_with_1000_replicas_and_an_odd_name(rig, page):
    address = rig.new_address()
    rig.serve(address, LONG_HEARTBEAT)
    rig.start(rig.build / "tests/operations/crowd", address, 1000, ODD_NAME)
    page.driver.get(rig.ask("dashboard", address)[1])
    page.await_text("#tiles div", "^Members1,000")
    assert page.driver.current_url == f"http://{address}/dashboard"
    page.await_text("#members tr:first-child", "^7.*straggler")
    assert (len(page.texts("#grid i")), len(page.texts("#members tr"))) == (1000, 50)
    shown = "<img src=x onerror=\"document.title='taken'\">'\\&\\x0a\\x1b[2J\\x9b\\u202e}"
    assert page.texts("#members tr:first-child td")[1] == shown
    assert (page.texts("img"), page.driver.title) == ([], "Muster: training")
    if os.environ["SCREENSHOT"]:
        page.driver.save_screenshot(os.environ["SCREENSHOT"].replace(".png", "-1000.png"))

    page.element("#filter").send_keys("GPU-124")
    assert page.texts("#members td:first-child") == [str(rank) for rank in range(992, 1000)]
    page.element("#grid i:nth-child(501)").click()
    assert page.texts("#members td:first-child") == ["500"]
    check_metrics(rig, address)
    assert len(rig.ask("status", address)[1].split("\n")) < 80


def test_fish_completes(rig):
    script = rig.ask("completion", "fish")[1]
    for typed, offered in [
        ("muster d", {"dashboard", "doctor", "drain"}),
        ("muster run --restart ", {"all", "failed"}),
    ]:
        ask = ["fish", "--no-config", "-c", f"{script}\ncomplete -C '{typed}'"]
        lines = subprocess.check_output(ask, text=True).splitlines()
        assert {line.split("\t")[0] for line in lines} == offered


def test_zsh_completes(rig):
    (rig.folder / "completion").write_text(rig.ask("completion", "zsh")[1])
    typist = r"""
        zmodload zsh/zpty
        zpty shell zsh -f
        zpty -w shell "autoload -U compinit; compinit -uD; source $1/completion"
        zpty -w shell "muster() { echo \"<\$*>\" }"
        zpty -w shell $'muster dra\t--for\t'
        zpty -r shell line '*<d*>*'
        print -r -- $line"""
    shell = rig.start("zsh", "-fc", typist, "zsh", rig.folder)
    assert shell.wait() == 0
    assert "<drain --force>" in "\n".join(shell.out)
