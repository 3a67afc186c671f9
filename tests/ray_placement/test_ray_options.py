"""`ray_options` reach the actor, or are refused."""

import os

import pytest
from loopback_cluster import on

import tensact as ta
from tensact.actors.remote.ray_options import actor_options

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_a_device_runs_on_the_node_it_names(ray, rt):
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    def node_id(_):
        return ray.get_runtime_context().get_node_id()

    for name in ("near", "far"):
        (node,) = [node["NodeID"] for node in ray.nodes() if name in node["Resources"]]
        pinned = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, False), "num_cpus": 0}
        for options in (on(name), pinned):
            with rt.spawn("cpu", placement="ray", ray_options=options) as device:
                assert device.session().submit(node_id).result(20) == node


def test_resources_and_environment_reach_the_actor_and_close_returns_them(ray, rt):
    def seen(_):
        return ray.get_runtime_context().get_assigned_resources()["GPU"], os.environ["COLOUR"]

    options = {"num_gpus": 1, "runtime_env": {"env_vars": {"COLOUR": "green"}}}
    for _ in range(2):  # The cluster has one GPU.
        with rt.spawn("cpu", placement="ray", ray_options=options, timeout=60) as device:
            assert device.session().submit(seen).result(20) == (1, "green")


@pytest.mark.parametrize(
    ("kind", "given", "gpus"),
    [
        ("cpu", None, None),
        ("cuda:0", None, 1),
        ("cuda:0", {"num_gpus": 0.5}, 0.5),
        ("cuda:1", {"num_gpus": 2}, 2),
    ],
)
def test_a_cuda_device_asks_for_a_gpu_by_default(kind, given, gpus):
    assert actor_options(kind, given).get("num_gpus") == gpus


def test_a_cuda_device_waits_for_a_free_gpu(rt):
    rt.spawn("cpu", placement="ray", ray_options={"num_gpus": 1})
    with pytest.raises(TimeoutError):
        rt.spawn("cuda", placement="ray", timeout=3)


@pytest.mark.parametrize(
    ("device", "options", "named"),
    [
        ("cpu", ["num_gpus"], "mapping"),
        ("cpu", {"num_gpu": 1}, "num_gpu"),
        ("cpu", {1: 1}, "ray_options"),
        ("cpu", {"num_cpus": -1}, "num_cpus"),
        ("cpu", {"num_cpus": "two"}, "num_cpus"),
        ("cpu", {"num_gpus": 1.5}, "whole"),
        ("cpu", {"resources": {"CPU": 1}}, "CPU"),
        ("cpu", {"runtime_env": {"env_vars": 1}}, "ray_options"),
        ("cpu", {"max_restarts": 3}, "max_restarts"),
        ("cpu", {"max_task_retries": 3}, "max_task_retries"),
        ("cpu", {"lifetime": "detached"}, "lifetime"),
        ("cuda:1", None, "num_gpus"),
    ],
)
def test_wrong_options_are_refused(rt, device, options, named):
    with pytest.raises(ta.InvalidArgument, match=named):
        rt.spawn(device, placement="ray", ray_options=options, timeout=20)


def test_resources_that_no_node_has_end_in_the_timeout(ray, rt):
    options = {**on("nowhere"), "name": "unplaced"}
    with pytest.raises(TimeoutError):
        rt.spawn("cpu", placement="ray", ray_options=options, timeout=1)
    rt.close()
    assert "unplaced" not in ray.util.list_named_actors()
