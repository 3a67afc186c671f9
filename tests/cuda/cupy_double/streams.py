"""Devices, streams and events. `module` binds each class to one machine."""

import threading

from cupy_double import errors
from cupy_double.errors import INVALID_DEVICE, INVALID_HANDLE, CUDARuntimeError
from cupy_double.graphs import RELAXED, Capture, refuse


class Device:
    def __init__(self, device=None):
        self.id = self._machine.thread.device if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __enter__(self):
        outer = self._machine.thread.device
        self.use()
        self._machine.thread.outer_devices.append(outer)
        return self

    def __exit__(self, *args):
        self._machine.thread.device = self._machine.thread.outer_devices.pop()

    def use(self):
        if not 0 <= self.id < self._machine.gpus:
            raise CUDARuntimeError(INVALID_DEVICE)
        self._machine.thread.device = self.id
        return self

    def synchronize(self):
        refuse(self._machine.captures(self.id))  # From any thread, and in every mode.
        self._machine.wait_for_device(self.id, "device")
        self._machine.check(self.id)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else self._machine.new_queue(blocking=not non_blocking).ptr
        self.device_id = -1 if null else self._machine.thread.device

    def __eq__(self, other):
        return isinstance(other, Stream) and other.ptr == self.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        thread = self._machine.thread
        self.use()
        thread.entered_streams.append((thread.device, self))
        return self

    def __exit__(self, *args):
        """Back to the enclosing `with`, or the default stream: CuPy forgets a `use`."""
        thread = self._machine.thread
        device, _ = thread.entered_streams.pop()
        thread.streams[device] = dict(thread.entered_streams).get(device, self.null)

    def use(self):
        thread = self._machine.thread
        if self.device_id not in (-1, thread.device):
            raise RuntimeError(f"This stream was not created on device {thread.device}")
        thread.streams[thread.device] = self
        return self

    @property
    def is_non_blocking(self):
        return not self._machine.queue(self).blocking

    @property
    def done(self):
        queue = self._machine.queue(self)
        refuse(filter(None, [queue.capture]))
        return self._machine.poll(queue.clock) and queue.device not in self._machine.errors

    def synchronize(self):
        queue = self._machine.queue(self)
        refuse(filter(None, [queue.capture]))
        self._machine.wait(queue.clock, "stream")
        self._machine.check(queue.device)

    def begin_capture(self, mode=None):
        queue = self._machine.queue(self)
        if self.ptr == 0:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        with self._machine.locked():
            self._machine.check(queue.device)
            if queue.capture:
                raise CUDARuntimeError(errors.ILLEGAL_STATE)
            queue.capture = Capture(RELAXED if mode is None else mode)

    def end_capture(self):
        queue = self._machine.queue(self)
        with self._machine.locked():
            if (capture := queue.capture) is None:
                raise CUDARuntimeError(errors.ILLEGAL_STATE)
            if capture.mode != RELAXED and capture.thread != threading.get_ident():
                raise CUDARuntimeError(errors.CAPTURE_WRONG_THREAD)
            queue.capture = None
            if not capture.is_valid:
                raise CUDARuntimeError(errors.CAPTURE_INVALIDATED)
            return self._machine.cupy.cuda.Graph(capture.nodes)

    def record(self, event=None):
        if event is None:
            event = self._machine.cupy.cuda.Event(block=False, disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event):
        queue = self._machine.queue(self)
        with self._machine.locked():
            self._machine.check(queue.device)
            self._machine.enqueue(queue, "a wait", after=event._clock)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._device = self._machine.thread.device
        self._machine.check(self._device)
        self._clock = {}  # An event that was never recorded is complete.

    def record(self, stream=None):
        machine = self._machine
        queue = machine.current_queue() if stream is None else machine.queue(stream)
        if queue.device != self._device:
            raise CUDARuntimeError(INVALID_HANDLE)
        with machine.locked():
            machine.check(queue.device)
            self._clock = machine.enqueue(queue, "an event")

    @property
    def done(self):
        """CuPy reports an error here only as false."""
        return self._machine.poll(self._clock) and self._device not in self._machine.errors

    def synchronize(self):
        self._machine.wait(self._clock, "event")
        self._machine.check(self._device)
