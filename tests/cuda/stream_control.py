"""Helpers for tests that hold the double's streams."""

import threading

import tensact as ta

WAIT = 20


def stream_of(session):
    def stream(backend):
        return ta.with_cuda_session(backend, lambda cuda: cuda.stream)

    return session.submit(stream).result(WAIT)


def launched(session):
    """Returns once the actor has handled all that was sent, whatever its stream is doing."""
    reached = threading.Event()
    session.submit(lambda backend: reached.set())
    assert reached.wait(WAIT)


class CudaArrayInterface:
    """A producer that writes on `stream`, and has only the CUDA array interface."""

    def __init__(self, array, stream):
        self._array = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, "stream": stream.ptr}


class DLPack:
    """A producer that writes on `stream`, and has only DLPack."""

    def __init__(self, array, stream):
        self._array, self._stream = array, stream

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, **options):
        with self._stream:
            return self._array.__dlpack__(**options)
