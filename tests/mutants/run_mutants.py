"""`make mutants`: plants each bug in a copy of the package, and shows that the tester finds it."""

import argparse
import compileall
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mutants import MUTANTS

from tensact.testing.counts import counted

ROOT = Path(__file__).parents[2]
SCHEDULES = 5000


def copy_package(folder):
    """The package as an install lays it out, compiled once for all the copies made from it."""
    package = folder / "control" / "tensact"
    shutil.copytree(ROOT / "tensact", package)
    compileall.compile_dir(package, quiet=1)
    return package.parent


def mutated(mutant, source):
    count = source.count(mutant.old)
    if count != 1:
        raise ValueError(f"{mutant.name}: its text is in {mutant.path} {count} times, not once")
    return source.replace(mutant.old, mutant.new)


def plant(mutant, control):
    tree = shutil.copytree(control, control.with_name(mutant.name))
    path = tree / "tensact" / mutant.path
    path.write_text(mutated(mutant, path.read_text("utf-8")), "utf-8")
    for compiled in path.parent.glob(f"__pycache__/{path.stem}.*"):
        compiled.unlink()
    return tree


def tensact(tree, *arguments):
    """The command's report. `python -m` looks in the working folder first."""
    command = [sys.executable, "-m", "tensact", *arguments, "--json"]
    done = subprocess.run(command, cwd=tree, capture_output=True, text=True, timeout=600)
    if not done.stdout:
        raise RuntimeError(f"{tree.name}: the tester did not run:\n{done.stderr}")
    return json.loads(done.stdout)


def simulate(tree, faults, schedules):
    return tensact(tree, "stress", "--simulate", f"--schedules={schedules}", *["--faults"] * faults)


def hunt(mutant, control):
    """The tester's report, and what is wrong with that, if anything."""
    tree = plant(mutant, control)
    report = simulate(tree, mutant.faults, SCHEDULES)
    if report["ok"]:
        return report, "SURVIVED"
    (fault,) = report["faults"]
    if fault["kind"] not in mutant.kinds:
        return report, f"found as {fault['kind']}: {fault['message']}"
    replay = shlex.split(fault["replay"])[1:]
    if tensact(tree, *replay)["faults"] != [fault]:
        return report, f"another process does not repeat {fault['replay']}"
    if not tensact(control, *replay)["ok"]:
        return report, f"the control also fails {fault['replay']}"
    return report, None


def show(mutant, report, complaint, verbose):
    found = ""
    for fault in report["faults"]:
        found = (
            f"{fault['kind'].replace('_', ' '):<15}shrunk to {counted(fault['steps'], 'action')}"
        )
    print(f"{mutant.name:<30}{report['schedules']:>6} schedules  {complaint or found}", flush=True)
    for fault in report["faults"] if verbose else ():
        print(fault["message"], *fault["program"], fault["replay"], "", sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the mutants to run (default all)")
    parser.add_argument("-v", "--verbose", action="store_true", help="print each shrunk case")
    args = parser.parse_args()
    chosen = [mutant for mutant in MUTANTS if mutant.name in args.names or not args.names]
    if unknown := set(args.names) - {mutant.name for mutant in chosen}:
        parser.error(f"no mutant is named {unknown.pop()}")
    start, missed, reach = time.monotonic(), 0, {False: 0, True: 0}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        control = copy_package(Path(folder))
        hunts = pool.map(lambda mutant: hunt(mutant, control), chosen)
        for mutant, (report, complaint) in zip(chosen, hunts, strict=True):
            show(mutant, report, complaint, args.verbose)
            missed += complaint is not None
            reach[mutant.faults] = max(reach[mutant.faults], report["schedules"])
        # The control runs every schedule that any mutant did.
        modes = [faults for faults in reach if reach[faults]]
        controls = list(pool.map(lambda faults: simulate(control, faults, reach[faults]), modes))
    for faults, report in zip(modes, controls, strict=True):
        name = "control, with faults" if faults else "control"
        verdict = "clean" if report["ok"] else f"FAILED: {report['faults'][0]['replay']}"
        print(f"{name:<30}{report['schedules']:>6} schedules  {verdict}")
    print(f"{len(chosen) - missed} of {len(chosen)} caught, in {time.monotonic() - start:.0f} s")
    return 1 if missed or not all(report["ok"] for report in controls) else 0


if __name__ == "__main__":
    sys.exit(main())
