"""Stream detector frames through three devices: correct, reduce and accumulate.

python examples/pipeline.py [--kill [STAGE]] [--placement thread] [--device cuda:0]
"""

import argparse
import contextlib
import hashlib
import os
import queue
import signal
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

import tensact as ta

STAGES = ("correct", "reduce", "accumulate")
BIN = 4  # The reduce stage sums squares of BIN × BIN pixels.
RESTART_SECONDS = 60


class Detector:
    """A seeded stand-in for an X-ray camera that looks at a flickering diffraction ring."""

    def __init__(self, side: int, seed: int = 0) -> None:
        self.seed = seed
        rng, shape = np.random.default_rng(seed), (side, side)
        self.dark = rng.uniform(90, 110, shape).round().astype(np.float32)
        self.gain = rng.uniform(0.8, 1.2, shape).astype(np.float32)
        self.mask = (rng.random(shape) > 0.01).astype(np.float32)  # 0 at the hot pixels.
        axis = np.linspace(-1, 1, side)
        self.ring = 5 + 200 * np.exp(-(((np.hypot(axis[:, None], axis) - 0.6) / 0.05) ** 2))

    def frames(self, count: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng([self.seed, 1])
        for _ in range(count):
            photons = rng.poisson(self.ring * rng.uniform(0.5, 1.5))
            yield np.where(self.mask, self.dark + photons / self.gain, 65535).astype(np.uint16)


class Stage:
    """A device, with a session that holds its calibration."""

    def __init__(
        self, rt: ta.Runtime, device: str, placement: str, *calibration: np.ndarray
    ) -> None:
        self._arrays = calibration
        self._loaded = queue.SimpleQueue()
        self.device = rt.spawn(device, placement=placement, threads=1, on_restart=self._load)
        self._load(self.device)
        self.session, self.calibration = self._loaded.get()

    def _load(self, device: ta.Device) -> None:
        """After a restart this runs on a thread of its own, so it hands over through a queue."""
        session = device.session()
        self._loaded.put((session, [session.tensor(array).freeze() for array in self._arrays]))

    def recover(self) -> None:
        """Go on with the same session if it lives, or else with the one that `on_restart` opens."""
        while True:
            # A survivor reports its neighbour's loss once. Only a dead session raises again.
            with contextlib.suppress(ta.DeviceLost):
                self.session.sync()
            try:
                return self.session.sync()
            except ta.DeviceLost as loss:
                try:
                    self.session, self.calibration = self._loaded.get(timeout=RESTART_SECONDS)
                except queue.Empty:
                    raise loss from None


class InFlight(NamedTuple):
    number: int
    counts: Future
    # For some frames, the accumulated image as it stands after them.
    checkpoint: Future | None


class Pipeline:
    """Keeps the frames since its last checkpoint, since a detector cannot take one again."""

    def __init__(
        self,
        rt: ta.Runtime,
        detector: Detector,
        device: str = "cpu",
        placement: str = "process",
        window: int = 8,
        checkpoint_every: int = 16,
    ) -> None:
        calibrations = ((detector.dark, detector.gain), (detector.mask,), ())
        self.stages = {
            name: Stage(rt, device, placement, *arrays)
            for name, arrays in zip(STAGES, calibrations, strict=True)
        }
        self.window, self.checkpoint_every = window, checkpoint_every
        # The checkpoint: the sum of the first `saved` frames, binned.
        self.image, self.saved = np.zeros([side // BIN for side in detector.dark.shape]), 0
        self.losses: list[str] = []
        self.resent = 0
        self._unsaved: deque[np.ndarray] = deque()
        self._reported = 0

    def run(self, frames: Iterable[np.ndarray]) -> Iterator[tuple[int, float]]:
        """Each frame's number and total counts, once and in order. `image` is then their sum."""
        source = iter(frames)
        while True:
            try:
                yield from self._run_from_checkpoint(source)
                return
            except ta.DeviceLost as loss:
                self.losses.append(str(loss))
                for stage in self.stages.values():
                    stage.recover()
                self.resent += len(self._unsaved)

    def _run_from_checkpoint(self, source: Iterator[np.ndarray]) -> Iterator[tuple[int, float]]:
        # Whichever stage was lost, the running sum is too: adding a lost frame fails it.
        total = self.stages["accumulate"].session.tensor(self.image)
        in_flight: deque[InFlight] = deque()
        for number, frame in enumerate(self._old_then_new(source), self.saved):
            in_flight.append(self._send(number, frame, total))
            # Back-pressure: the source is not read again until the oldest frame is through.
            if len(in_flight) == self.window:
                yield from self._finish(in_flight.popleft())
        while in_flight:
            yield from self._finish(in_flight.popleft())
        self._save(total.get(), self._reported)

    def _old_then_new(self, source: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        yield from list(self._unsaved)
        for frame in source:
            self._unsaved.append(frame)
            yield frame

    def _send(self, number: int, frame: np.ndarray, total: ta.Tensor) -> InFlight:
        """Queue one frame's whole journey. Nothing here waits, so the stages overlap."""
        correct, reduce, accumulate = self.stages.values()
        (dark, gain), (mask,) = correct.calibration, reduce.calibration
        corrected = (correct.session.tensor(frame) - dark) * gain

        rows, columns = total.shape
        squares = (corrected.to(reduce.session) * mask).reshape(rows, BIN, columns, BIN)
        binned = reduce.session.sum(squares, (1, 3), dtype=np.float64)

        arrived = binned.to(accumulate.session)
        total += arrived
        due = (number + 1) % self.checkpoint_every == 0
        return InFlight(number, arrived.sum().fetch(), total.fetch() if due else None)

    def _finish(self, frame: InFlight) -> Iterator[tuple[int, float]]:
        counts = float(frame.counts.result())
        if frame.number == self._reported:  # A frame that was sent again may be out already.
            self._reported += 1
            yield frame.number, counts
        if frame.checkpoint is not None:
            self._save(frame.checkpoint.result(), frame.number + 1)

    def _save(self, image: np.ndarray, frames: int) -> None:
        for _ in range(frames - self.saved):
            self._unsaved.popleft()
        self.image, self.saved = image, frames


def kill(stage: Stage, placement: str) -> int | None:
    """Kill a stage's worker, and give its pid, or None if the stage is down already."""
    if (pid := stage.device.pid) is None:
        return None
    if placement == "process":
        os.kill(pid, signal.SIGKILL)
    else:  # On Ray the pid may be another machine's, so the signal is sent from there.
        stage.session.submit(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    return pid


def matches_numpy(detector: Detector, count: int, counts: list[float], image: np.ndarray) -> bool:
    """Whether the results are those of a plain loop in float64, to float32's precision."""
    expected, total = [], np.zeros(detector.dark.shape)
    for frame in detector.frames(count):
        corrected = (frame.astype(np.float64) - detector.dark) * detector.gain * detector.mask
        expected.append(corrected.sum())
        total += corrected
    binned = sum(total[i::BIN, j::BIN] for i in range(BIN) for j in range(BIN))
    return (
        len(counts) == count
        and np.allclose(counts, expected, rtol=1e-6)
        and np.allclose(image, binned, rtol=1e-6)
    )


def join_ray() -> None:
    """Tensact uses the Ray that its app has joined: the one at RAY_ADDRESS, or on this machine."""
    import ray

    if not ray.is_initialized():
        ray.init(address="auto")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--frames", type=int, default=400, help="how many (default 400)")
    add("--side", type=int, default=256, help="pixels along a frame's side (default 256)")
    add("--window", type=int, default=8, help="the most frames in flight (default 8)")
    add("--device", default="cpu", help="cpu (default), cuda:N or auto")
    add(
        "--placement",
        choices=("thread", "process", "ray"),
        default="process",
        help="where the devices run (default process); ray joins a running cluster",
    )
    add(
        "--kill",
        nargs="?",
        choices=STAGES,
        const="reduce",
        help="kill this stage's worker half way (reduce, if none is named)",
    )
    args = parser.parse_args(argv)
    for flag in ("frames", "window"):
        if getattr(args, flag) < 1:
            parser.error(f"--{flag} must be at least 1, not {getattr(args, flag)}")
    if not BIN <= args.side <= 4096 or args.side % BIN:
        parser.error(f"--side must be a multiple of {BIN}, from {BIN} to 4096, not {args.side}")
    if args.kill and args.placement == "thread":
        parser.error("--kill needs a worker to kill; use --placement process or ray")
    return args


def stream(args: argparse.Namespace, detector: Detector, pipeline: Pipeline) -> list[float]:
    def frames() -> Iterator[np.ndarray]:
        for number, frame in enumerate(detector.frames(args.frames)):
            if args.kill and number == args.frames // 2:
                if (pid := kill(pipeline.stages[args.kill], args.placement)) is None:
                    print(f"the {args.kill} stage was down already before frame {number}")
                else:
                    print(f"killed the {args.kill} stage (pid {pid}) before frame {number}")
            yield frame

    results, start = [], time.perf_counter()
    for number, counts in pipeline.run(frames()):
        results.append(counts)
        if number % max(1, args.frames // 8) == 0:
            print(f"frame {number}: {counts:,.0f} counts")
    print(f"frames: {len(results)}, in {time.perf_counter() - start:.2f} s")
    return results


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    detector = Detector(args.side)
    try:
        if args.placement == "ray":
            join_ray()
        with ta.Runtime() as rt:
            pipeline = Pipeline(rt, detector, args.device, args.placement, args.window)
            counts = stream(args, detector, pipeline)
    except (ta.TensactError, ImportError, ConnectionError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    for loss in pipeline.losses:
        print(f"recovered: {loss}")
    if pipeline.losses:
        print(f"frames sent again: {pipeline.resent}")
    if not matches_numpy(detector, args.frames, counts, pipeline.image):
        print("error: the result differs from NumPy's", file=sys.stderr)
        return 1
    print(f"matches NumPy; image digest {hashlib.sha256(pipeline.image).hexdigest()[:16]}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
