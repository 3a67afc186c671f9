import pytest
from mutants import MUTANTS
from run_mutants import ROOT, copy_package, hunt, mutated

# `make mutants` runs them all.
QUICK = ("wake-before-delivery", "transfer-aliases-source")


def test_every_edit_still_applies():
    for mutant in MUTANTS:
        compile(mutated(mutant, (ROOT / mutant.path).read_text("utf-8")), mutant.name, "exec")


@pytest.fixture(scope="module")
def control(tmp_path_factory):
    return copy_package(tmp_path_factory.mktemp("mutants"))


@pytest.mark.parametrize("name", QUICK)
def test_the_tester_finds_it_and_replays_it(control, name):
    (mutant,) = [mutant for mutant in MUTANTS if mutant.name == name]
    report, complaint = hunt(mutant, control)
    assert complaint is None
    assert report["faults"][0]["steps"] <= 5
