"""Each page's examples, run from top to bottom in a folder of their own.

A block marked `recipe` is run on data of its shape by another test. One marked `setup` installs or builds.
"""

import csv
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from r2stream.cli.flags import RUN
from r2stream.rows.rejects import MEANINGS
from r2stream.stats.figures import FIGURES
from tests.support.broker import Broker, free_port, has_java
from tests.support.command import ROOT, Running, counts, eventually, r2stream
from tests.support.needs import need
from tests.support.topics import Topics

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IN_SPARK = """from tests.support.spark import session
with session() as spark:
    query = None
    exec({!r})
    if query:
        query.processAllAvailable()
        assert sum(each["numInputRows"] for each in query.recentProgress) == 2400
        query.stop()
"""


def blocks(page):
    return re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def examples(page):
    return [block for block in blocks(page) if block[0] == "toml" or (block[0] != "text" and not block[1])]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """A broker of their own, since the examples name their topics."""
    need(has_java(), "Java and Maven, to run Kafka")
    with Broker(tmp_path_factory.mktemp("docs")) as broker, (ROOT / "examples/deliveries.csv").open() as file:
        topics = Topics(broker)
        for name in ("scored", "predictions", "outcomes", "r2", "alerts"):
            topics.create(name=name)
        topics.send("scored", list(csv.DictReader(file)))
        with Running("demo", "--out", f"kafka://{broker.address}") as demo:
            demo.until(lambda: "publishing" in demo.stderr)
        yield broker.address


@contextmanager
def running(command, folder, environment):
    """Enters once the command has ended well, or for one that goes on, has shown that it works."""
    log = folder / f"{abs(hash(command))}.out"
    goes_on = re.search(r"kafka://|--follow|serve|demo|tail ", command)
    state = re.search(r"--state (\S+)", command)

    def has_shown_life():
        assert process.poll() is None, log.read_text()
        counted = state and counts(folder / state[1])
        sign = (
            "rows read"
            if "examples/" in command and "--serve" in command
            else 'dashboard is at|publishing to|"r2"'
        )
        return re.search(sign, log.read_text()) or (counted and "--serve" not in command)

    with log.open("w") as output:
        process = subprocess.Popen(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        if goes_on:
            eventually(has_shown_life)
        else:
            assert process.wait(120) == 0, log.read_text()
        yield log
        assert process.poll() is None or not goes_on, log.read_text()
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
    assert process.wait(30) == 0 or "|" in command, log.read_text()
    assert "Traceback" not in log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples(page, address, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    eu = ["--time", "ts", "--by", "city", "--window", "1h", "--state", tmp_path / "eu.db"]
    r2stream("run", tmp_path / "examples", *eu)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment, port = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}, str(free_port())
    with ExitStack() as stack:
        for language, name, text in examples(page):
            text = text.replace("127.0.0.1:19092", address).replace("8080", port).replace("8081", "0")
            if language == "toml":
                (tmp_path / name).write_text(text)
                r2stream("run", *["examples"] * ("sources" not in text), "--config", name, cwd=tmp_path)
            elif language == "python":
                text = IN_SPARK.format(text) if page.stem == "spark" else text
                subprocess.run([sys.executable, "-c", text], cwd=tmp_path, env=environment, check=True)
            else:
                for command in text.replace("\\\n", "").splitlines():
                    # Without a port they would take 8080.
                    command += " --serve 0" * bool(re.fullmatch(r"r2stream (demo|serve( \S+\.db)+)", command))
                    log = stack.enter_context(running(command, tmp_path, environment))
                    if "--window 10s" in command:
                        eventually(lambda log=log: re.search("FIRING r2<0.8 .*Lisbon", log.read_text()))


def test_make_targets_exist():
    targets = {
        target for page in PAGES for target in re.findall(r"(?:`|^)make ([\w-]+)", page.read_text(), re.M)
    }
    assert {"example", "demo", "test"} <= targets
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_flag_figure_and_cause_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    flags = [parameter.opts[0] for parameter in RUN if parameter.opts[0].startswith("--")]
    assert [
        name for name in (*flags, *(f"`{each}`" for each in (*FIGURES, *MEANINGS))) if name not in text
    ] == []
