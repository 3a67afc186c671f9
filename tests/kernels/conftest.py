import pytest

import tensact as ta


@pytest.fixture
def anywhere(placement, _shared_device):
    """A session on each placement. Its device is shared."""
    with _shared_device("measured", placement).session() as session:
        yield session


@pytest.fixture
def evaluate():
    """Runs `foreach(index -> body(index, *slices))` into a new array of that shape and dtype."""

    def run(session, body, shape, dtype, *arrays):
        def kernel(out: ta.OutputTensor, x: ta.InputTensor, y: ta.InputTensor):
            ta.foreach(lambda i: body(i, *(x, y)[: len(arrays)]), out)

        tensors = [a if isinstance(a, ta.Tensor) else session.tensor(a) for a in arrays]
        out = session.zeros(shape, dtype)
        return session.call(kernel, tensors[0], tensors[-1], out=out).get(60)

    return run
