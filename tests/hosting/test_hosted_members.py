"""A handle offers whatever its object does, however the object comes by it."""

import functools
import logging
import types

import numpy as np
import pytest

import tensact as ta

PATIENCE = 20


def test_a_descriptor_may_give_a_method_or_a_lazy_value(device, caplog):
    class Conditional:  # As scikit-learn's `available_if` is.
        def __init__(self, function):
            self.function = function

        def __get__(self, instance, owner):
            return self.function.__get__(instance, owner)

    class Lazy(Conditional):
        def __get__(self, instance, owner):
            return self.function(instance)

    class Model:
        loads = 0

        @Conditional
        def predict(self, x):
            return 2 * x

        @Lazy
        def table(self):
            self.loads += 1
            return [1, 2]

    model = device.host(lambda s: Model())
    assert [model.predict(x).result(PATIENCE) for x in (1, 2)] == [2, 4]
    assert model.loads.result(PATIENCE) == 0
    assert model.table.result(PATIENCE) == [1, 2]
    model.close()
    assert not [each for each in caplog.records if each.levelno >= logging.ERROR]


def test_a_read_follows_the_call_that_adds_the_attribute(device, gate):
    class Estimator:
        def fit(self, wait):
            wait()
            self.coef, self.predict = 3, lambda x: 3 * x

    model = device.host(lambda s: Estimator())
    model.fit(gate.pass_through)
    coef, prediction, missing = model.coef, model.predict(2), model.missing
    gate.open()
    assert (coef.result(PATIENCE), prediction.result(PATIENCE)) == (3, 6)
    assert isinstance(missing.exception(PATIENCE), AttributeError)
    assert not hasattr(model, "missing")


def test_every_change_of_attributes_shows(device):
    class Changing:
        def __init__(self, s):
            self.model, self.old = None, 1

        def load(self):
            self.model = abs

        def rename(self):
            self.new = vars(self).pop("old")

        def fail(self):
            self.fault = 2
            raise ValueError

        @ta.batched
        def count(self, requests):
            self.size = len(requests)
            return requests

    changing = device.host(Changing)
    changing.load().result(PATIENCE)
    assert changing.model(-5).result(PATIENCE) == 5
    changing.rename().result(PATIENCE)
    assert changing.new.result(PATIENCE) == 1
    changing.fail().exception(PATIENCE)
    assert changing.fault.result(PATIENCE) == 2
    changing.count(0).result(PATIENCE)
    assert changing.size.result(PATIENCE) == 1
    changing.hook = abs
    assert changing.hook(-7).result(PATIENCE) == 7


def test_a_wrapper_offers_what_it_wraps(device):
    class Config(dict):
        __getattr__ = dict.__getitem__

    class Wrapper:
        def __init__(self, s):
            self.config, self.inner = Config(rate=1), range(2, 9)

        def __getattr__(self, name):
            return getattr(self.inner, name)

    with device.host(Wrapper) as wrapper, device.host(lambda s: Config(rate=1)) as config:
        assert [wrapper.index(n).result(PATIENCE) for n in (3, 4)] == [1, 2]
        assert (wrapper.stop.result(PATIENCE), config.rate.result(PATIENCE)) == (9, 1)
        assert isinstance(wrapper.missing().exception(PATIENCE), AttributeError)


def test_a_close_that_is_data_is_left_alone(device):
    with device.host(lambda s: types.SimpleNamespace(open=1, close=np.ones(2))) as prices:
        assert prices.open.result(PATIENCE) == 1


def test_a_partial_of_a_generator_streams(device):
    def count(limit):
        yield from range(limit)

    assert list(device.host(lambda s: functools.partial(count, 3))()) == [0, 1, 2]


def test_a_pytorch_module_is_called_as_its_forward_is():
    torch = pytest.importorskip("torch")

    class Batched(torch.nn.Module):
        @ta.batched
        def forward(self, requests):
            return torch.stack(requests).sum(1)

        def calibrate(self):
            self.register_buffer("scale", torch.tensor(2.0))

    class Streaming(torch.nn.Module):
        def forward(self, limit):
            yield from range(limit)

    with ta.Runtime() as rt:
        device = rt.spawn("cpu")
        model = device.host(lambda s: Batched())
        assert model(torch.ones(5)).result(PATIENCE) == 5
        model.calibrate().result(PATIENCE)
        assert model.scale.result(PATIENCE) == 2
        assert not hasattr(model, "generate")
        assert list(device.host(lambda s: Streaming())(2)) == [0, 1]


def test_a_scripts_class_may_use_the_decorators_of_functools(device):
    class Model:
        @functools.cached_property
        def table(self):
            return [1]

        @functools.lru_cache(maxsize=2)  # noqa: B019
        def double(self, x):
            return 2 * x

        @functools.singledispatchmethod
        def describe(self, x):
            return "anything"

        @describe.register
        def _(self, x: int):
            return "a number"

    model = device.host(lambda s: Model())
    futures = [model.table, model.double(2), model.describe(1), model.describe("")]
    assert [each.result(PATIENCE) for each in futures] == [[1], 4, "a number", "anything"]
