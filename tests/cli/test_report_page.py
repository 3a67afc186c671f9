"""`--report`, and the timeline behind its plots and behind the judgement of memory."""

import errno
import os
import re
import subprocess
import sys
import tempfile
from html.parser import HTMLParser

import pytest

from tensact.cli import command
from tensact.cli.command import main
from tensact.testing.stress import page, timeline
from tensact.testing.stress.plots import Charts
from tensact.testing.stress.report import Report, describe

MIB = 1 << 20


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, tag, style=None):
        return sum(name == tag and style in (None, a.get("class")) for name, a in self.tags)


def report_of(memory_at, seconds=1200):
    report = Report(0)
    for now in range(1, seconds + 1):
        report.count(ops=100)
        report.add_program(1, 0.01, {})
        report.advance(now, {"the app": int(memory_at(now) * MIB)}.copy)
    report.judge_memory(["the app"])
    return report


@pytest.mark.parametrize(
    ("memory_at", "is_flat"),
    [
        (lambda t: 200 + t % 50, True),
        (lambda t: 100 + min(t, 350), True),
        (lambda t: 200 + 150 * (t > 800), True),
        (lambda t: 200 + t / 20 + t % 7, False),
    ],
    ids=["noise", "warm-up", "one step", "3 MiB a minute"],
)
def test_only_steady_growth_is_a_leak(memory_at, is_flat):
    assert report_of(memory_at).summary()["ok"] == is_flat


def test_a_long_run_keeps_few_samples_and_loses_nothing():
    samples = report_of(lambda _: 1, 5000).summary(timeline=True)["timeline"]
    assert timeline.MAX_SAMPLES // 2 <= len(samples) < timeline.MAX_SAMPLES
    assert [each["start"] for each in samples[1:]] == [each["end"] for each in samples[:-1]]
    assert {each["ops_per_second"] for each in samples} == {100}


def test_the_page_marks_faults_escapes_text_and_needs_nothing_else():
    report, hostile = report_of(lambda _: 50, 20), '<script src="x">&amp;</script>'
    report.add_injected("kill_worker")
    report.advance(21, lambda: {hostile: MIB})
    report.add_fault("hangs", hostile, waits=[hostile], seed=[0], program=[hostile])
    html = page.render(report.summary(timeline=True), f"tensact stress --device {hostile}")
    parsed = Parsed(html)
    assert "tensact stress: FAILED" in parsed.text
    assert f"hang: {hostile}" in parsed.text
    assert [parsed.count(tag) for tag in ("svg", "circle", "script", "link")] == [4, 1, 0, 0]
    assert parsed.count("path", "loss") == parsed.count("path", "found") == 4
    assert not any({"src", "href"} & set(attributes) for _, attributes in parsed.tags)
    assert not re.search(r"url\(|@import", html)


def test_a_count_of_one_is_singular():
    report = Report(0)
    report.count(ops=1, fused_ops=1, errors=1)
    report.add_program(1, 0.01, {"failing_op": 1})
    report.advance(1, dict)
    for kind in ("wrong_results", "hangs", "hangs", "leaks"):
        report.add_fault(kind, "planted")
    text = describe(report.summary())
    assert text.endswith("FAILED: 1 op, 1 wrong result, 2 hangs, 1 leak")
    assert not re.search(r"\b1 \w+s\b|were", text)


def test_a_run_that_never_began_has_a_page_too():
    assert "Nothing was measured" in page.render(Report(0).summary(timeline=True), "")


def test_a_bad_path_is_refused_before_the_run_and_a_bad_run_leaves_files_alone(capsys, tmp_path):
    folders = (tmp_path, f"{tmp_path}/new/", "")
    for path in (*folders, tmp_path / "missing" / "a.html", tmp_path / ("x" * 300)):
        with pytest.raises(SystemExit, match="2"):
            main(["stress", "--seconds=600", f"--report={path}"])
        assert f"--report: cannot write '{path}'" in capsys.readouterr().err
    old = tmp_path / "old.html"
    old.write_text("kept")
    for path in (old, tmp_path / "new.html"):
        assert main(["stress", "--device=abacus", f"--report={path}"]) == 2
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old.html", "kept")]


@pytest.mark.parametrize("seconds", [0.001, 0.25, 10, 600, 1200, 80_000, 10**7])
def test_no_label_is_clipped(seconds):
    charts = Charts(seconds, [])
    html = charts.lines("", {"ops": [(0, 1), (seconds, 10**9)]})
    html += charts.dots("", {"kill_frozen_worker": [seconds]})
    (width,) = set(re.findall(r'viewBox="0 0 (\d+)', html))
    labels = re.findall(r'<text x="([\d.]+)"[^>]*text-anchor="(\w+)">([^<]+)', html)
    assert len(labels) == html.count("<text")
    for x, anchor, label in labels:
        # At 12 px in DejaVu Sans, a wide font: a digit is 0.64 em, and these average less.
        length = 12 * sum(0.64 if c.isdigit() else 0.32 if c in ",. " else 0.58 for c in label)
        start = float(x) - length * {"middle": 0.5, "end": 1}[anchor]
        assert 0 <= start <= int(width) - length, label


@pytest.fixture
def run_during_which(monkeypatch, tmp_path):
    """Gives the status of a run in which something happens. Temporary files go to `spare`."""
    (tmp_path / "spare").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "spare"))

    def run(happen, path):
        def stress(*_):
            happen()
            return report_of(lambda _: 50, 20).summary(timeline=True)

        monkeypatch.setattr(command, "stress", stress)
        return main(["stress", f"--report={path}"])

    return run


def test_a_reader_of_the_old_page_never_sees_the_new_one(run_during_which, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = tmp_path / "a.html"
    path.write_text("old")
    with path.open() as reader:
        assert run_during_which(lambda: None, "~/a.html") == 0
        assert reader.read() == "old"
    assert path.read_text().endswith("</html>\n")


@pytest.mark.parametrize("mishap", [lambda path: path.parent.rmdir(), lambda path: path.mkdir()])
def test_a_path_that_goes_bad_does_not_lose_the_page(run_during_which, capsys, tmp_path, mishap):
    path = tmp_path / "out" / "a.html"
    path.parent.mkdir()
    assert run_during_which(lambda: mishap(path), path) == 2
    (spare,) = (tmp_path / "spare").iterdir()
    assert "tensact stress: clean" in spare.read_text()
    out, err = capsys.readouterr()
    assert "clean: 2,000 ops" in out
    assert f"cannot write {path}" in err
    assert f"the report is in {spare}" in err


def test_a_write_that_stops_halfway_keeps_the_old_page(tmp_path):
    path = tmp_path / "a.html"
    path.write_text("old")
    script = (
        "import resource, sys; from tensact.cli import command\n"
        "from tensact.testing.stress.report import Report\n"
        "command.stress = lambda *_: Report(0).summary(timeline=True)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
        "sys.exit(command.main(['stress', '--report', sys.argv[1]]))"
    )
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-B", "-c", script, path]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("File too large")) == (2, 2)
    assert "clean" in done.stdout
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("a.html", "old")]


def test_a_page_that_cannot_be_replaced_is_overwritten(run_during_which, monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.EBUSY, "it is a mount point")

    path = tmp_path / "a.html"
    path.write_text("old")
    monkeypatch.setattr(type(path), "replace", refuse)
    assert run_during_which(lambda: None, path) == 0
    assert path.read_text().endswith("</html>\n")
