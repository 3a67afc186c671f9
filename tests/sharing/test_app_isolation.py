"""Whatever one app does, the others go on, and the worker frees all that it held."""

import contextlib
import socket
import struct

import cloudpickle
import msgpack
import numpy as np
import pytest
from sharing_rig import NAME, WAIT, attach, frozen, held_by, host, resident_bytes

import tensact as ta
from tensact.actors.remote import actor_records as records
from tensact.actors.remote import wire
from tensact.actors.remote.channel import IN_SEGMENT, INLINE, LINE, framed
from tensact.actors.sharing import greeting
from tensact.actors.sharing.folder import Folder
from tensact.actors.sharing.listing import named_devices


def packet(*body, table=(), inline=()):
    return framed(msgpack.packb(body), table, inline, 0)


def call(number, name, *arguments, kind=1):
    return packet(1, (records.CALL, number, name, kind, False, arguments, 0))


class RawApp(contextlib.ExitStack):
    """Speaks the protocol by hand, with a line to the shared model and another to a session."""

    def __init__(self, folder):
        super().__init__()
        with Folder.at(str(folder)) as opened:
            self.link = self.enter_context(opened.connect(NAME))
        greeting.send(self.link, {"wants": "attach", **greeting.versions()}, WAIT)
        assert greeting.receive(self.link, lambda: True)
        self.link.settimeout(WAIT)
        self.link.sendall(packet(0, [(wire.HELLO, ta.__version__, NAME, (), (), 1)]))
        self.actor = self._line(wire.HOST, 1, f"{NAME}/model", "model")
        self.session = self._line(wire.OPEN, 2, f"{NAME}/raw", None, None, ())
        factory = cloudpickle.dumps(None)
        table = [(INLINE, 0, len(factory))]
        self.actor.sendall(packet(1, (records.ATTACH, ()), table=table, inline=[factory]))
        assert b"count" in self.actor.recv(1 << 16)

    def _line(self, *record):
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(
                self.link, [packet(0, [record], table=[(LINE, 0, 0)])], [theirs.fileno()]
            )
        ours.settimeout(WAIT)
        return self.enter_context(ours)


@pytest.fixture
def bystander(rt, journal, eventually):
    """Gives a check that it still works, and that the worker holds only what it did before."""
    device = attach(rt)
    model, session, worker = host(device, journal), device.session(), device.pid

    class Bystander:
        pid = worker

        def works(self):
            assert model.echo(5).result(WAIT) == 5
            assert session.ones(3).sum().item() == 3
            assert device.pid == worker

        def is_alone(self):
            eventually(lambda: all(np.less_equal(held_by(worker), before)))
            eventually(lambda: len(named_devices()[0]["apps"]) == 1)
            self.works()
            assert journal.read_text().split() == ["built"]

    Bystander().works()
    before = held_by(worker)
    return Bystander()


ANYWHERE = [
    framed(b"\xc1\xc1", (), (), 0),
    packet(),
    struct.pack("<QIQ", 1 << 62, 0, 0),
    struct.pack("<QIQ", 0, (1 << 32) - 1, 0),
    packet(1, (), table=[(INLINE, 0, 1 << 62)]),
    packet(1, (), table=[(IN_SEGMENT, 99, 8)]),
    packet(1, (), table=[(200, 0, 0)]),
]
BAD = {
    "link": [
        *ANYWHERE,
        packet(0, [(99,)]),
        packet(0, [(wire.LOG_LEVELS, {"": "loud"}, 0)]),
        packet(0, [(wire.POLICY, None, [(("a", "b"), "fast")])]),
        packet(0, [(wire.HOST, 1, f"{NAME}/model", "model")]),
        packet(0, [(wire.CLOSE, 77, "")]),
    ],
    "actor": [
        *ANYWHERE,
        packet(1, (99,)),
        call({}, "count"),
        call(1, {}, kind=3),
        packet(1, (records.CONSUMED, 1, "much")),
        packet(1, (records.WITHDRAW, {})),
        packet(1, (records.ATTACH, ())),
    ],
    "session": [*ANYWHERE, packet(2, [(99,)]), packet(2, [(wire.COMPUTE, "x", None)])],
}


def test_a_bad_packet_costs_only_its_sender(bystander, folder):
    for where, packets in BAD.items():
        for bad in packets:
            with RawApp(folder) as app:
                getattr(app, where).sendall(bad)
                heard = b""
                expected = b"DeviceLost" if where == "session" else b"was refused"
                while expected not in heard:
                    piece = (app.session if where == "session" else app.link).recv(1 << 16)
                    assert piece, (where, bad)
                    heard += piece
                bystander.works()
    with Folder.at(str(folder)) as opened, opened.connect(NAME) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        bystander.is_alone()


def test_half_a_packet_stalls_nobody_and_takes_no_memory(bystander, folder):
    before = resident_bytes(bystander.pid)
    with RawApp(folder) as app:
        for each in (app.link, app.actor, app.session):
            each.sendall(struct.pack("<QIQ", 1 << 29, 0, 0) + bytes(1 << 20))
        bystander.works()
        assert resident_bytes(bystander.pid) < before + (64 << 20)
    bystander.is_alone()


def test_an_app_that_floods_and_never_reads_is_held_back(bystander, folder):
    before = resident_bytes(bystander.pid)
    with RawApp(folder) as app:
        floods = [
            (app.actor, lambda number: call(number, "zeros", 1000)),
            (app.session, lambda number: packet(2, [(wire.SYNC, number)])),
        ]
        for line, make in floods:
            line.settimeout(0.5)
            with pytest.raises(TimeoutError):  # noqa: PT012
                for number in range(1, 200_000):
                    line.sendall(make(number))
        bystander.works()
        assert resident_bytes(bystander.pid) < before + (64 << 20)
    bystander.is_alone()


def test_a_frozen_and_then_killed_app_gives_everything_back(
    bystander, new_app, journal, eventually
):
    before = resident_bytes(bystander.pid)
    app = new_app()
    app(
        f"device = attach(rt); model = host(device, {str(journal)!r}); s = device.session()\n"
        "def cyclic(s): held = [np.ones(1 << 24)]; held.append(held); return held\n"
        "own = device.host(cyclic); made = s.ones(1 << 24); sent = s.tensor(np.ones(1 << 23))\n"
        "s.sync(); calls = [model.echo(np.ones(1 << 18)) for _ in range(20)]"
    )
    assert resident_bytes(bystander.pid) > before + (192 << 20)
    with frozen(app.pid):
        bystander.works()
        app.kill()
    bystander.is_alone()
    eventually(lambda: resident_bytes(bystander.pid) < before + (48 << 20))


def test_an_app_that_closes_gets_its_segments_back(bystander, other):
    from tensact.runtime import supervisor_of

    with attach(other) as device:
        kept = device.session().tensor(np.ones(1 << 21))
        assert kept.sum().item() == 1 << 21
    segments = supervisor_of(other).pool.segments
    assert segments
    assert [each.lease() for each in segments] == [None] * len(segments)
    bystander.is_alone()
