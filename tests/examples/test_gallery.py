"""Each bug of the gallery is found and replays from its seed, and each fix passes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from gallery import NAMES, check

ROOT = Path(__file__).parents[2]
FIX_SCHEDULES = 1000 if os.environ.get("TENSACT_SLOW") == "1" else 60
# How each app's own bug shows, so that no other failure passes for it.
SYMPTOMS = {
    "cancellation_leak": "with [01] of 2 slots free",
    "check_then_act": "loaded 2 times",
    "double_booking": "2 guests paid",
    "double_retry": "the customer paid (80|120)",
    "lock_order": "the cycle is client",
    "lost_device": "indexed only",
    "lost_update": "and [12]0 billed",
    "missed_notification": "main waits to be notified",
    "mutual_ask": "the cycle is Replica",
    "pool_starvation": "(?s)nothing can run.*pool-2 waits for a future",
    "shared_buffer": "the callers got",
    "shutdown_race": r"and wrote \[\]",
    "stale_cache": "the cache says 3",
    "stale_weights": "the model says 0",
    "stolen_wakeup": "pop from empty list",
    "torn_swap": "a cat was called a dog",
}
REPLAY = """
import json, sys
from gallery import check

failures = {}
for name, seed in json.loads(sys.argv[1]).items():
    try:
        check(name, seed=seed, schedules=1)
    except AssertionError as failure:
        failures[name] = str(failure)
print(json.dumps(failures))
"""


def python(*arguments, cwd=ROOT):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=100)


def test_each_bug_is_found_and_replays_in_a_new_process():
    failures = {}
    for name in NAMES:
        try:
            check(name, schedules=1000)
        except AssertionError as failure:
            failures[name] = str(failure)
    for name, text in failures.items():
        assert re.search(SYMPTOMS[name], text), text
    seeds = {name: int(re.findall(r"seed=(\d+)", text)[-1]) for name, text in failures.items()}
    replay = python("-c", REPLAY, json.dumps(seeds), cwd=ROOT / "examples")
    assert (replay.returncode, replay.stderr) == (0, "")
    assert json.loads(replay.stdout) == failures
    assert sorted(failures) == sorted(SYMPTOMS)


@pytest.mark.parametrize("name", NAMES)
def test_the_fix_passes(name):
    check(name, fixed=True, schedules=FIX_SCHEDULES)


def test_the_command_prints_the_failure():
    run = python("-m", "examples.gallery", "lost_update")
    assert (run.returncode, run.stderr) == (0, "")
    assert re.search(SYMPTOMS["lost_update"], run.stdout)
    assert "schedules=1" in run.stdout
