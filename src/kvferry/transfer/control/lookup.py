"""Asks a port for its rank's address, on asyncio and with no Transceiver."""

import asyncio
import socket
import threading
from concurrent.futures import Future

from kvferry.allowed_sources import AllowedSources
from kvferry.config import TransceiverConfig
from kvferry.errors import KVFerryError
from kvferry.host_port import as_ip
from kvferry.keys import Keys
from kvferry.transfer.control import causes
from kvferry.transfer.control.address import HostPort, parse, parse_source
from kvferry.transfer.control.dialer import open_socket, resolve
from kvferry.transfer.control.handshake import Handshake

_resolving: dict[HostPort, Future[list[str]]] = {}


async def look_up(peer: str, config: TransceiverConfig, timeout_s: float) -> str:
    """Proves the key to the rank at the `host:port` `peer`, and returns its `address`, all within `timeout_s`.

    A full address stands for its host and port. Raises a KVFerryError that names the cause.
    """
    source = HostPort(*parse_source(peer)[:2])
    handshake = Handshake(Keys(config.key).all, calling=True, is_lookup=True)
    deadline = asyncio.get_running_loop().time() + timeout_s
    try:
        async with asyncio.timeout_at(deadline):
            ips = await _allowed_ips(source, config)
    except TimeoutError:
        raise causes.unresolved(source, f"no answer within {timeout_s:.3g} s") from None
    with await _connect(source, ips, deadline) as connection:
        try:
            async with asyncio.timeout_at(deadline):
                await _shake_hands(connection, handshake)
        except TimeoutError:
            raise causes.frozen(source, timeout_s) from None
        except OSError as error:
            raise causes.hung_up(source, error) from None
        except KVFerryError as error:
            raise type(error)(f"{source}: {error}") from None
    return str(parse(handshake.address))


async def _allowed_ips(source: HostPort, config: TransceiverConfig) -> list[str]:
    allowed = None if config.allowed_sources is None else AllowedSources(config.allowed_sources)
    if ip := as_ip(source.host):
        ips = [str(ip)]
    elif allowed and not allowed.may_look_up(*source):
        ips = []
    else:
        try:
            ips = await asyncio.wrap_future(_resolution(source))
        except (OSError, ValueError) as error:
            raise causes.unresolved(source, error) from None
    if ips := [ip for ip in ips if not allowed or allowed.may_dial(source.host, ip, source.port)]:
        return ips
    raise causes.not_allowed(source)


def _resolution(source: HostPort) -> Future[list[str]]:
    """One thread for all who ask meanwhile. A resolver that hangs would fill the loop's own pool, and delay its end."""
    ours: Future[list[str]] = Future()
    ours.set_running_or_notify_cancel()  # so that one caller's timeout does not cancel it for the others

    def run() -> None:
        try:
            ours.set_result(resolve(*source))
        except Exception as error:
            ours.set_exception(error)

    if (running := _resolving.get(source)) and not running.done():
        return running
    threading.Thread(target=run, name="kvferry-setup", daemon=True).start()
    _resolving[source] = ours
    ours.add_done_callback(lambda _: _resolving.pop(source, None))
    return ours


async def _connect(source: HostPort, ips: list[str], deadline: float) -> socket.socket:
    """Each address gets its share of the time that is left."""
    loop = asyncio.get_running_loop()
    for number, ip in enumerate(ips):
        patience_s = max(deadline - loop.time(), 0) / (len(ips) - number)
        try:
            async with asyncio.timeout(patience_s):
                return await _connect_to(ip, source.port)
        except TimeoutError:
            failure = causes.dropped(source, patience_s)
        except (OSError, ValueError) as error:
            failure = causes.not_connected(source, error)
    raise causes.with_note(failure, causes.loopback_note(source.host))


async def _connect_to(ip: str, port: int) -> socket.socket:
    connection, target = open_socket(ip, port)
    try:
        await asyncio.get_running_loop().sock_connect(connection, target)
    except BaseException:
        connection.close()
        raise
    return connection


async def _shake_hands(connection: socket.socket, handshake: Handshake) -> None:
    loop = asyncio.get_running_loop()
    while handshake.wanted:
        await loop.sock_sendall(connection, handshake.take())
        piece = b""
        while len(piece) < handshake.wanted:
            if not (data := await loop.sock_recv(connection, handshake.wanted - len(piece))):
                raise ConnectionResetError("it has exited")
            piece += data
            handshake.check_start(piece)
        handshake.feed(piece)
