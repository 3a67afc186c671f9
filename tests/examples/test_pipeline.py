import os
import runpy
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "pipeline.py"
example = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
DETECTOR = example.Detector(32)
FRAMES = list(DETECTOR.frames(30))
CORRECTED = (np.array(FRAMES, float) - DETECTOR.dark) * DETECTOR.gain * DETECTOR.mask
COUNTS = CORRECTED.sum((1, 2))
IMAGE = CORRECTED.reshape(30, 8, 4, 8, 4).sum((0, 2, 4))


def assert_right(pipeline, output):
    assert [number for number, _ in output] == list(range(len(FRAMES)))
    np.testing.assert_allclose([counts for _, counts in output], COUNTS, rtol=1e-6)
    np.testing.assert_allclose(pipeline.image, IMAGE, rtol=1e-6)


def test_output_is_ordered_and_the_window_bounds_the_frames_in_flight(rt, placement):
    pipeline = example.Pipeline(rt, DETECTOR, placement=placement, window=3)
    output, ahead = [], []

    def source():
        for taken, frame in enumerate(FRAMES, 1):
            ahead.append(taken - len(output))
            yield frame

    for result in pipeline.run(source()):
        output.append(result)
    assert_right(pipeline, output)
    assert max(ahead) == 3


@pytest.mark.parametrize(
    "kills",
    [
        {0: ["accumulate"], 12: ["correct"], 29: ["reduce"]},
        {10: example.STAGES, 30: ["accumulate"]},
    ],
    ids=["each in turn", "all at once, then after the last frame"],
)
def test_killed_stages_recover(rt, kills):
    pipeline = example.Pipeline(rt, DETECTOR, window=3, checkpoint_every=4)

    def source():
        for number in range(len(FRAMES) + 1):
            devices = [pipeline.stages[name].device for name in kills.get(number, ())]
            for device in devices:
                device.session().close()  # This waits for any restart.
            for pid in [device.pid for device in devices]:
                os.kill(pid, signal.SIGKILL)
            yield from FRAMES[number : number + 1]

    assert_right(pipeline, list(pipeline.run(source())))
    assert sum(device.restarts for device in rt.stats().devices) == sum(map(len, kills.values()))
    assert 0 < pipeline.resent <= len(pipeline.losses) * (3 + 4)


def test_the_command_gives_the_same_bits_after_a_kill(capsys, placement):
    flags = ["--frames=40", "--side=64", f"--placement={placement}"]
    if placement == "thread":
        with pytest.raises(SystemExit, match="2"):
            example.main([*flags, "--kill"])
        assert "needs a worker" in capsys.readouterr().err
        return
    assert example.main([*flags, "--placement=thread"]) == 0
    digest = capsys.readouterr().out.split()[-1]
    assert example.main([*flags, "--kill"]) == 0
    out = capsys.readouterr().out
    assert "recovered: cpu#1 was lost" in out
    assert out.split()[-1] == digest


def test_a_stage_that_is_down_is_not_killed(rt):
    stage = example.Stage(rt, "cpu", "process")
    stage.device.close()
    assert example.kill(stage, "process") is None


def test_the_check_notices_a_frame_that_is_lost_or_out_of_order():
    def check(counts, image):
        return example.matches_numpy(DETECTOR, len(FRAMES), list(counts), image)

    assert check(COUNTS, IMAGE)
    assert not check(COUNTS[1:], IMAGE)
    assert not check(COUNTS[::-1], IMAGE)
    assert not check(COUNTS, CORRECTED[1:].reshape(29, 8, 4, 8, 4).sum((0, 2, 4)))


@pytest.mark.parametrize("flag", ["--frames=0", "--window=0", "--side=30", "--kill=nothing"])
def test_bad_flags_are_refused(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        example.main([flag])
    assert flag.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_an_unknown_device_is_an_error(capsys):
    assert example.main(["--device=tpu"]) == 1
    assert "tpu" in capsys.readouterr().err
