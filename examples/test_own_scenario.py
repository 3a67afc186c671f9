"""A scenario and a kernel of one's own, simulated and then run on real threads.

pytest examples/test_own_scenario.py
"""

import re

import numpy as np
import pytest

import tensact as ta
from tensact.testing import simulate, soak


@ta.register("leaky_step")
def leaky_step(out: ta.OutputTensor, x: ta.InputTensor, y: ta.InputTensor, *, rate: float) -> None:
    ta.foreach(lambda i: np.maximum(x[i] - rate * y[i], 0), out)


def kernel_on_moving_tensors(scene):
    """The kernel's inputs are overwritten, and its output sent away, while it is still queued."""
    here, there = (device.session(max_pending_ops=2) for device in scene.devices)
    x, y = scene.rng.integers(-9, 9, (2, 16)).astype(np.float64)
    on_device = here.tensor(x)
    moved = here.call(leaky_step, on_device, there.tensor(y).to(here), rate=0.5).to(there)
    on_device[...] = 0
    np.testing.assert_array_equal(moved.get(), np.maximum(x - 0.5 * y, 0))


def add_in_place(total, gradient):
    total += gradient.to(total.session)


def read_then_write(total, gradient):
    """Wrong: another worker's write can come between the two."""
    total[...] = total.get() + gradient.get()


def parameter_server(scene, update=add_in_place):
    """Three workers add their gradients to one total."""
    total = scene.devices[0].session().zeros(4)
    gradients = scene.rng.integers(1, 9, (3, 4)).astype(np.float64)

    def worker(gradient):
        with scene.devices[1].session() as session:
            update(total, session.tensor(gradient))

    for finished in [scene.start(worker, gradient) for gradient in gradients]:
        finished.result()
    np.testing.assert_array_equal(total.get(), gradients.sum(0))


SCENARIOS = [parameter_server, kernel_on_moving_tensors]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("faults", [False, True])
def test_simulated(scenario, faults):
    simulate(scenario, schedules=50, faults=faults)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_live(scenario):
    assert soak(scenario, seconds=0.5, faults=True) > 0


def test_a_lost_update_is_found_and_replayed():
    def racy(scene):
        parameter_server(scene, read_then_write)

    with pytest.raises(AssertionError, match="Arrays are not equal") as found:
        simulate(racy)
    seed = int(re.search(r"seed=(\d+)", str(found.value))[1])
    with pytest.raises(AssertionError) as replayed:
        simulate(racy, seed=seed, schedules=1)
    assert str(replayed.value) == str(found.value)
