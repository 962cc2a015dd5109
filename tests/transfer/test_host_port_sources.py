"""A source of the form `host:port` means whichever instance listens there."""

import gc
import os
import select
import socket
import threading

import pytest

import kvferry as kf
from kvferry.backends.nixl import tcp_fallback
from kvferry.planning.default import DefaultTransferPlanner
from kvferry.transfer.control import dialer, handshake, turns
from kvferry.transfer.control.network import Network
from kvferry.transfer.recv import manager
from tests.transfer.rig import PATIENCE_S, done, failed, no_more, pending, port, resources, until
from tests.transfer.test_addresses import needs_ipv6

OPENING_BYTES = len(handshake.opening(bytes(32)))


def at(rank, host="127.0.0.1"):
    return f"{host}:{port(rank.address)}"


def move(senders, receiver, source, request="next", **options):
    sends = [sender.send(request) for sender in senders]
    done(receiver.receive(request, source, **options), *sends)
    assert receiver.holds(request)


def keeps_nothing(receiver):
    return receiver.idle() and not receiver.ferry._runtime.receiving.instances


@pytest.fixture
def restart(rank):
    """A new instance, whose rank 0 has the port of `old`."""

    def make(old, **ways):
        topology = kf.Topology(**ways)
        ranks = [rank("tcp", topology, port=port(old.address))]
        return ranks + [rank("tcp", topology, number, ranks[0].address) for number in range(1, topology.size)]

    return make


@pytest.fixture
def listener(stack):
    """It says nothing."""

    def make():
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        server.settimeout(PATIENCE_S)
        return server, f"127.0.0.1:{server.getsockname()[1]}"

    return make


class Forwarder:
    """Passes the bytes of one connection on, as a port forwarder does."""

    def __init__(self, server, target):
        self._server, self._target = server, ("127.0.0.1", port(target.address))

    def run(self, alter=bytes):
        """Until both ends have closed. Gives what the caller said, and what the listener did."""
        with self._server.accept()[0] as caller, socket.create_connection(self._target) as callee:
            heard, open_ends = {caller: b"", callee: b""}, [caller, callee]
            while open_ends:
                end = select.select(open_ends, [], [], PATIENCE_S)[0][0]
                if data := end.recv(4096):
                    (callee if end is caller else caller).sendall(alter(data))
                    heard[end] += data
                else:
                    open_ends.remove(end)
            return heard[caller], heard[callee]


class Resolver:
    """Names under .test are 127.0.0.1, or what `records` says. Those that begin with "slow" wait for `answer`."""

    def __init__(self):
        self.asked, self.records, self.answer, self._real = [], {}, threading.Event(), socket.getaddrinfo

    def __call__(self, host, *arguments, **options):
        if not host.endswith(".test"):
            return self._real(host, *arguments, **options)
        self.asked.append(host)
        if host.startswith("slow"):
            self.answer.wait(PATIENCE_S)
        if not (ips := self.records.get(host, ["127.0.0.1"])):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [found for ip in ips for found in self._real(ip, *arguments, **options)]


@pytest.fixture
def dns(monkeypatch):
    resolver = Resolver()
    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    yield resolver
    resolver.answer.set()


def test_every_backend_serves_several_spellings_at_once(instance, rank, backend):
    senders, receiver = instance(backend), rank(backend)
    sources = [at(senders[0]), at(senders[0], "localhost"), at(senders[1]), senders[0].address]
    sends = [sender.send(f"r{n}", [n]) for n in range(4) for sender in senders]
    done(*[receiver.receive(f"r{n}", source, [n]) for n, source in enumerate(sources)], *sends)
    assert all(receiver.holds(f"r{n}", [n]) for n in range(4))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["nixl"], indirect=True)
def test_so_does_nixl_where_it_has_only_tcp(instance, rank, backend, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    test_every_backend_serves_several_spellings_at_once(instance, rank, backend)


def test_nixl_awaits_a_sender_once_and_not_for_ever(monkeypatch):
    awaited = tcp_fallback.Awaited()
    for _ in range(2):
        awaited.add(("127.0.0.1", 1), True, "tcp/lo")
    monkeypatch.setattr(tcp_fallback, "_AWAITED_S", 0)
    awaited.add(("127.0.0.1", 2), True, "tcp/lo")
    assert list(awaited.current()) == [("127.0.0.1", 1)]


@needs_ipv6
def test_an_ipv6_host_stands_in_brackets(rank):
    sender = rank("tcp", host="::1")
    move([sender], rank("tcp"), at(sender, "[::1]"))


def test_data_goes_to_the_advertised_address_that_proved_the_key(rank, dns):
    sender = rank("tcp", advertise_host="advertised.test")
    dns.records["advertised.test"] = ["127.0.0.2", "127.0.0.1"]
    move([sender], rank("tcp", allowed_sources=["prefill.test"]), at(sender, "prefill.test"))
    assert dns.asked[0] == "prefill.test"
    assert set(dns.asked[1:]) == {"advertised.test"}


@pytest.mark.parametrize(
    ("allowed", "is_full", "host"),
    [(None, True, "advertised.test"), (["127.0.0.1"], False, "advertised.test"), (["127.0.0.1"], True, "127.0.0.1")],
)
def test_a_backend_gets_the_advertised_host_unless_it_was_checked(rank, dns, monkeypatch, allowed, is_full, host):
    peers, enter = set(), Network.enter
    monkeypatch.setattr(Network, "enter", lambda self, peer, ticket: peers.add(peer) or enter(self, peer, ticket))
    sender = rank("tcp", advertise_host="advertised.test")
    move([sender], rank("tcp", allowed_sources=allowed), sender.address if is_full else at(sender))
    assert peers == {(host, port(sender.address))}


def test_an_advertised_address_that_cannot_be_reached_is_explained(rank):
    sender, receiver = rank("tcp", advertise_host="127.0.0.2"), rank("tcp")
    for request in ("first", "second"):
        got = receiver.receive(request, at(sender))
        failed(got, kf.PeerLostError, "refused")
        assert all(part in str(got.error) for part in (f"source {at(sender)}", sender.address, "advertise_host"))
    until(lambda: keeps_nothing(receiver))


def test_a_forwarder_hears_only_the_lookup(instance, rank, listener):
    senders, receiver, (server, source) = instance("tcp"), rank("tcp"), listener()
    sends, got = [sender.send("r") for sender in senders], receiver.receive("r", source)
    asked, answered = Forwarder(server, senders[1]).run()
    done(got, *sends)
    assert receiver.holds("r")
    assert (len(asked), len(answered)) == (75, 395)
    assert answered[75:].rstrip(b"\0").decode() == senders[1].address
    move(senders, receiver, source)
    assert not select.select([server], [], [], 0)[0]


def test_an_address_that_was_changed_on_the_way_is_not_dialled(pair, listener):
    (sender, receiver), (server, source) = pair(), listener()
    got = receiver.receive("r", source)
    Forwarder(server, sender).run(lambda data: data.replace(b"//127.0.0.1:", b"//127.0.0.2:"))
    failed(got, kf.AuthenticationError, "key differs")


def test_a_sender_takes_no_message_after_a_lookup(rank):
    sender, lookup = rank(), handshake.Handshake(os.environ["KVFERRY_KEY"], calling=True, is_lookup=True)
    with socket.create_connection(("127.0.0.1", port(sender.address)), PATIENCE_S) as caller:
        while lookup.wanted:
            caller.sendall(lookup.take())
            lookup.feed(caller.recv(lookup.wanted, socket.MSG_WAITALL))
        assert lookup.address == sender.address
        assert caller.recv(1) == b""
    assert not sender.ferry._runtime.network._lent


@pytest.mark.parametrize("is_lookup", [False, True])
def test_the_answer_to_one_kind_of_handshake_is_none_to_the_other(is_lookup):
    caller = handshake.Handshake("key", calling=True, is_lookup=is_lookup)
    callee = handshake.Handshake("key", calling=False, address="somewhere")
    callee.feed(caller.take())
    caller.feed(callee.take())
    callee.feed(caller.take())
    assert callee.is_lookup == is_lookup
    caller.is_lookup = not is_lookup
    with pytest.raises(kf.AuthenticationError):
        caller.feed(callee.take()[:32])
        caller.feed(bytes(handshake.ADDRESS_BYTES))


def test_once_met_it_needs_no_python(pair):
    sender, receiver = pair()
    move([sender], receiver, at(sender), "first")
    with receiver.ferry._runtime.reactor:
        move([sender], receiver, at(sender))


def test_a_lookup_does_not_block_the_caller(pair, dns):
    sender, receiver = pair()
    sent, got = sender.send("r"), receiver.receive("r", at(sender, "slow.test"))
    pending(got)
    dns.answer.set()
    done(got, sent)


@pytest.mark.parametrize("held", [0, 1, 2])
def test_a_hold_is_received_or_declined_under_any_spelling(instance, rank, held):
    senders, receiver = instance(), rank()
    sources = [at(senders[0]), at(senders[1], "localhost"), senders[0].address]
    for request in ("wanted", "unwanted"):
        receiver.ferry.hold(request, sources[held])
        until(lambda request=request: all(sender.waiting_for(request) for sender in senders))
    move(senders, receiver, sources[held - 1], "wanted")
    receiver.ferry.decline("unwanted", sources[held - 1])
    for sender in senders:
        failed(sender.send("unwanted"), kf.PeerCancelledError, "declined")
    until(receiver.idle)


def test_a_rank_cannot_receive_one_id_under_two_spellings(instance):
    senders, receivers = instance(), instance()
    first = receivers[0].receive("r", senders[0], tag=b"first")
    until(lambda: all(sender.waiting_for("r") for sender in senders))
    failed(receivers[0].receive("r", at(senders[0]), (6, 7), tag=b"second"), kf.OfferTakenError)
    assert not any(sender.ferry.receivers_waiting("r") for sender in senders)
    sends = [sender.send("r", tag=b"first") for sender in senders]
    done(first)
    failed(receivers[0].receive("r", at(senders[1]), (6, 7), tag=b"first"), kf.OfferTakenError)
    done(receivers[1].receive("r", at(senders[0]), tag=b"first"), *sends)
    assert all(receiver.holds("r") and receiver.clean_outside() for receiver in receivers)


def test_a_decline_alone_reaches_every_rank(instance, rank):
    senders = instance()
    rank().ferry.decline("r", at(senders[1]))
    for sender in senders:
        failed(sender.send("r"), kf.PeerCancelledError, "declined")


def test_the_request_after_a_restart_finds_the_new_instance(rank, restart):
    senders, receiver = [rank("tcp")], rank("tcp")
    source = at(senders[0])
    for n, tp in enumerate([2, 1, 4, 1]):
        receiver.ferry.hold(f"held {n}", source)
        until(lambda n=n, senders=senders: all(sender.waiting_for(f"held {n}") for sender in senders))
        move(senders, receiver, source, f"held {n}")
        lost = receiver.receive(f"lost {n}", source)
        for sender in senders:
            sender.ferry.close()
        failed(lost, kf.PeerLostError)
        senders = restart(senders[0], tp=tp)
    move(senders, receiver, source)


def test_a_killed_process_is_followed_by_its_successor(rank, process, restart):
    child, receiver = process(backend="tcp"), rank("tcp")
    lost = receiver.receive("lost", at(child))
    until(lambda: "the last offer" in receiver.waiting_for("lost"))
    child.kill()
    failed(lost, kf.PeerLostError)
    failed(receiver.receive("between", at(child)), kf.PeerLostError, f"cannot reach {at(child)}")
    move(restart(child), receiver, at(child))


@pytest.mark.parametrize(("dp", "hint"), [(2, 1), (4, 3), (4, None)])
def test_ranks_that_outlive_the_port_are_left(instance, rank, restart, dp, hint):
    old, receiver = instance("tcp", attention_dp=True), rank("tcp")
    source = at(old[0])
    lost = [receiver.receive(f"lost {n}", source, source_dp_rank=n) for n in range(2)]
    until(lambda: old[0].waiting_for("lost 0") and old[1].waiting_for("lost 1"))
    old[0].ferry.close()
    failed(lost[0], kf.PeerLostError)
    receiver.ferry._runtime.reactor.catch_up()
    move(restart(old[0], tp=dp, attention_dp=True)[-1:], receiver, source, source_dp_rank=hint)
    failed(lost[1], kf.PeerLostError)


@pytest.mark.parametrize("named", [0, 1])
def test_a_rank_that_restarts_alone_harms_no_other_group(instance, rank, named):
    senders, receiver = instance("tcp", attention_dp=True), rank("tcp")
    source = at(senders[named])
    got = [receiver.receive(f"r{n}", source, [n], source_dp_rank=n) for n in range(2)]
    until(lambda: senders[0].waiting_for("r0") and senders[1].waiting_for("r1"))
    senders[1].ferry.close()
    failed(got[1], kf.PeerLostError)
    new = rank("tcp", kf.Topology(tp=2, attention_dp=True), 1, senders[0].address, port=port(senders[1].address))
    until(lambda: new.address in senders[0].ferry.dump()["ranks"].values())
    move([new], receiver, source, source_dp_rank=1)
    done(senders[0].send("r0", [0]), got[0])


def test_unused_aliases_make_room_and_disturb_no_other(pair, dns, monkeypatch):
    monkeypatch.setattr(manager, "_MAX_ALIASES", 2)
    forgotten = []
    monkeypatch.setattr(DefaultTransferPlanner, "forget_peer", lambda _, peer: forgotten.append(peer.name))
    sender, receiver = pair()
    sent, got = sender.send("r", streaming=True), receiver.receive("r", at(sender, "busy.test"))
    for n in range(6):
        move([sender], receiver, at(sender, f"alias-{n}.test"), f"r{n}")
    until(lambda: len(sender.ferry.dump()["receivers"]) == 2)
    receiver.ferry.hold("held", at(sender, "alias-5.test"))
    failed(receiver.receive("refused", at(sender, "third.test")), kf.BusyError, "2 other names")
    move([sender], receiver, at(sender))
    pending(sent, got)
    assert forgotten == []


def test_an_alias_stays_until_its_decline_is_told_and_a_lost_decline_is_logged(pair, dns, monkeypatch, log):
    monkeypatch.setattr(manager, "_MAX_ALIASES", 1)
    sender, receiver = pair(advertise_host="slow.test")
    receiver.ferry.decline("told", at(sender, "first.test"))
    until(lambda: "slow.test" in dns.asked)
    receiver.ferry.decline("lost", at(sender, "second.test"))
    until(lambda: "given up here, ['lost']" in log.text)
    dns.answer.set()
    failed(sender.send("told"), kf.PeerCancelledError, "declined")


def test_a_refused_connection_makes_no_planner_forget_a_peer(pair, monkeypatch):
    forgotten = []
    sender, receiver = pair()
    move([sender], receiver, sender.address)
    monkeypatch.setattr(receiver.ferry._runtime.identity, "forget", forgotten.append)

    def refuse(*_):
        raise kf.PeerIncompatibleError("no more")

    monkeypatch.setattr(sender.ferry._runtime.identity, "accept", refuse)
    failed(receiver.receive("r", at(sender)), kf.PeerIncompatibleError, "no more")
    sender.ferry.close()
    until(lambda: keeps_nothing(receiver))
    receiver.ferry._runtime.reactor.catch_up()
    assert len(forgotten) == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("prefill", "a port from"),
        ("[::1]", "a port from"),
        ("prefill:0", "1 to 65535"),
        ("prefill:65536", "1 to 65535"),
        ("prefill:None", "1 to 65535"),
        ("prefill:80\n", "1 to 65535"),
        ("::1:80", "brackets"),
        (":80", "needs a host"),
        ("http://prefill:80", "nor a host name"),
        ("pre fill:80", "nor a host name"),
        ("pre\0fill:80", "nor a host name"),
        ("\ud800:80", "nor a host name"),
        ("[::1%\ud800]:80", "nor a host name"),
        ("127.1:80", "nor a host name"),
        pytest.param("a." * 5000 + "a:80", "nor a host name", id="long"),
        (["prefill", 80], "not a string"),
    ],
)
def test_a_malformed_source_raises(rank, source, cause):
    receiver = rank()
    for call in (receiver.receive, receiver.ferry.hold, receiver.ferry.decline):
        with pytest.raises(kf.UsageError, match=cause) as raised:
            call("r", source)
        assert len(str(raised.value)) < 300


def test_a_bad_source_fails_only_its_request(instance, rank, dns, listener):
    receivers, sender, stranger = instance(), rank(), rank(key="another")
    server, closed = listener()
    server.close()
    dns.records["unknown.test"] = []
    got = receivers[0].receive("good", at(sender))
    for source, kind, text in [
        (closed, kf.PeerLostError, "refused"),
        ("unknown.test:80", kf.PeerLostError, "not known"),
        (at(stranger), kf.AuthenticationError, "key differs"),
        (at(receivers[0]), kf.PeerIncompatibleError, "the receiving instance itself"),
        (at(receivers[1]), kf.PeerIncompatibleError, "the receiving instance itself"),
    ]:
        receivers[0].ferry.hold("held", source)
        receivers[0].ferry.decline("declined", source)
        failed(receivers[0].receive("r", source), kind, text)
        failed(receivers[0].receive("held", source), kind, text)
    done(sender.send("good"), got, receivers[1].receive("good", at(sender)))
    until(lambda: len(receivers[0].ferry._runtime.receiving.instances) == 1 and receivers[0].idle())


@pytest.mark.parametrize(
    ("reply", "kind", "text", "num_bytes"),
    [
        (b"", kf.PeerLostError, "silent", OPENING_BYTES),
        (b"220 ready\r\n", kf.ProtocolError, "does not speak kvferry", OPENING_BYTES),
        (handshake.opening(bytes(32)) + bytes(32), kf.AuthenticationError, "key differs", OPENING_BYTES + 32),
        (b"kvferry\0\0\1" + bytes(33), kf.PeerIncompatibleError, "2 here, 1 on the peer", OPENING_BYTES),
    ],
    ids=["silent", "another protocol", "no proof", "version 1"],
)
def test_a_listener_without_the_key_gets_only_the_handshake(rank, listener, reply, kind, text, num_bytes):
    receiver, (server, source) = rank(heartbeat_s=60 if reply else 0.25), listener()
    got = receiver.receive("r", source)
    receiver.ferry.decline("declined", source)
    with server.accept()[0] as caller:
        caller.sendall(reply)
        failed(got, kind, text)
        assert len(caller.makefile("rb").read()) == num_bytes
    until(lambda: keeps_nothing(receiver))


def test_thousands_of_bad_sources_leave_nothing_behind(rank, listener):
    receiver, (server, source) = rank(allowed_sources=["127.0.0.1"]), listener()
    server.close()
    before = resources()
    for n in range(700):
        receiver.ferry.hold("r", f"127.1.{n // 250}.{n % 250}:1")
        receiver.ferry.decline("r", f"127.2.{n // 250}.{n % 250}:1")
        receiver.receive("r", f"127.3.{n // 250}.{n % 250}:1")
    failed(receiver.receive("last", source), kf.PeerLostError)
    until(lambda: keeps_nothing(receiver) and no_more(resources(), before))
    gc.collect()
    assert len(receiver.ferry._runtime.network._connections) <= 1


def test_hopeless_sources_take_few_threads_and_sockets_and_let_others_by(rank, dns, listener, monkeypatch):
    monkeypatch.setattr(dialer, "_MAX_LOOKUPS", 4)
    monkeypatch.setattr(dialer, "_MAX_SOCKETS", 8)
    monkeypatch.setattr(turns, "_MAX_WAITING", 50)
    known, new, receiver = rank("tcp"), rank("tcp"), rank("tcp")
    move([known], receiver, at(known, "known.test"), "first")
    known.ferry.close()
    until(lambda: keeps_nothing(receiver))
    known = rank("tcp", port=port(known.address))
    silent = [listener()[1] for _ in range(100)]
    before = resources()
    bad = [receiver.receive("r", source) for source in silent + [f"slow-{n}.test:1" for n in range(100)]]
    failed(bad[8], kf.BusyError, "too many new sources")
    failed(bad[104], kf.BusyError, "too many new sources")
    assert no_more(resources(), {"threads": before["threads"] + 4, "fds": before["fds"] + 8})
    move([known], receiver, at(known, "known.test"))
    move([new], receiver, at(new))


@pytest.mark.parametrize(
    ("allowed", "host"),
    [
        ("127.0.0.0/8", "127.0.0.1"),
        ("127.0.0.0/8:{port}", "prefill.test"),
        ("127.0.0.1", "[::ffff:127.0.0.1]"),
        ("[::ffff:127.0.0.0/104]:{port}", "127.0.0.1"),
        ("Prefill.test:{port}", "PREFILL.test"),
    ],
)
def test_an_allowed_source_leads_to_all_its_ranks(instance, rank, dns, allowed, host):
    senders = instance("tcp")
    receiver = rank("tcp", allowed_sources=["127.9.0.0/16", allowed.format(port=port(senders[0].address))])
    move(senders, receiver, at(senders[0], host))


@pytest.mark.parametrize(
    ("allowed", "host", "is_looked_up"),
    [
        ([], "127.0.0.1", False),
        (["127.0.0.2"], "127.0.0.1", False),
        (["127.0.0.2"], "prefill.test", True),
        (["127.0.0.1:1"], "127.0.0.1", False),
        (["127.0.0.1:1"], "prefill.test", False),
        (["::/0"], "[::ffff:127.0.0.1]", False),
        (["::/0"], "mapped.test", True),
        (["other.test"], "prefill.test", False),
        (["prefill.test"], "127.0.0.1", False),
    ],
)
@pytest.mark.parametrize("form", ["{}", "kvferry://{}/" + "a" * 16 + "-" + "a" * 16], ids=["host:port", "address"])
def test_any_other_source_is_not_dialled(rank, dns, listener, allowed, host, is_looked_up, form):
    receiver, (server, _) = rank(allowed_sources=allowed), listener()
    dns.records["mapped.test"] = ["::ffff:127.0.0.1"]
    source = form.format(f"{host}:{server.getsockname()[1]}")
    receiver.ferry.decline("declined", source)
    failed(receiver.receive("r", source), kf.PeerLostError, "allowed_sources")
    assert bool(dns.asked) == is_looked_up
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.accept()


def test_only_the_allowed_addresses_of_a_name_are_dialled(rank, dns, stack):
    sender = rank("tcp")
    decoy = stack.enter_context(socket.create_server(("127.0.0.2", port(sender.address))))
    dns.records["prefill.test"] = ["127.0.0.2", "127.0.0.1"]
    move([sender], rank("tcp", allowed_sources=["127.0.0.1"]), at(sender, "prefill.test"))
    decoy.setblocking(False)
    with pytest.raises(BlockingIOError):
        decoy.accept()


def test_the_leader_is_no_source(instance, rank):
    senders = instance(allowed_sources=[])
    move(senders, rank(), at(senders[1]))


def test_a_list_of_allowed_sources_is_frozen():
    config = kf.TransceiverConfig(allowed_sources=["10.0.0.0/8", "fd00::/8", "::1", "[::1]:80", "prefill-0:8998"])
    assert {config} == {kf.TransceiverConfig(allowed_sources=tuple(config.allowed_sources))}


@pytest.mark.parametrize(
    ("allowed", "cause"),
    [
        ("10.0.0.0/8", "must be a list"),
        ([8998], "not a string"),
        (["10.0.0.0/33"], "IPv4 or IPv6 network"),
        (["10.0.0.1/8"], "host bits set"),
        (["10.0.0"], "nor a host name"),
        (["*.cluster"], "nor a host name"),
        (["prefill:0"], "port 0"),
        (["prefill:http"], "HOST:PORT"),
    ],
)
def test_a_wrong_list_of_allowed_sources_is_explained(allowed, cause):
    with pytest.raises(kf.UsageError, match=f"allowed_sources.*{cause}"):
        kf.TransceiverConfig(allowed_sources=allowed)
