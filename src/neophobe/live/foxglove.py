"""A client of the Foxglove bridge (https://github.com/foxglove/ws-protocol, docs/spec.md)."""

import asyncio
import json
import logging
import socket
import struct
import sys
from collections.abc import Container
from contextlib import closing, suppress
from functools import partial
from itertools import count
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidURI, WebSocketException
from websockets.frames import CloseCode
from websockets.typing import Subprotocol
from websockets.uri import parse_uri

from neophobe.errors import NeophobeError
from neophobe.live.clock import SimulatedTime
from neophobe.live.context import RETRY_INTERVAL_S, SourceContext
from neophobe.live.routing import Route, RouteKind, TopicRouter
from neophobe.recordings.ros import MessageDecoder
from neophobe.support.formatting import redact_url
from neophobe.support.limits import MAX_MESSAGE_BYTES

SUBPROTOCOLS = [Subprotocol("foxglove.sdk.v1"), Subprotocol("foxglove.websocket.v1")]
DATA_OPCODE, TIME_OPCODE = 1, 2
DATA_HEADER = struct.Struct("<BIQ")  # opcode, subscription ID, receive time at the bridge in ns
TIME_MESSAGE = struct.Struct("<BQ")  # opcode, simulated time in ns
PING_INTERVAL_S, RESPONSE_TIMEOUT_S = 1.0, 4.0
SILENT_LOGGER = logging.Logger("websockets", logging.CRITICAL)  # failures become health events instead

# Each group of routes has its own connection, so that small messages never queue behind images.
CONNECTION_ROUTES = {
    "frames": {RouteKind.FRAMES},
    "signals": {RouteKind.SIGNALS, RouteKind.POSE, RouteKind.CLOCK},
    "watched": {RouteKind.WATCHED},
    "time": set(),  # receives only the bridge's simulated time, which must not queue behind any data
}


class _QuickAckConnection(ClientConnection):
    """Disables Linux's delayed ACK, which after each ping makes the bridge hold data back for 40 ms."""

    def data_received(self, data: bytes) -> None:
        if sys.platform == "linux":
            self.transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        super().data_received(data)


class FoxgloveSource:
    def __init__(self, address: str, context: SourceContext) -> None:
        self.name, self._address, self._context = redact_url(address), address, context
        self._router, self._simulation = TopicRouter(context), SimulatedTime()
        try:
            parse_uri(address)
        except (InvalidURI, ValueError):
            raise NeophobeError(f"Cannot watch {self.name}. Expected ws://HOST:PORT.") from None

    def run(self) -> None:
        inputs, workers = self._context.inputs, self._context.workers
        groups = ["frames"] if inputs.frames else []
        groups += ["watched"] if inputs.arrivals.watched_streams else []
        with workers.run_threads(
            *(partial(self._run_group, group) for group in (*groups, "signals", "time"))
        ):
            workers.stop_event.wait()

    def _run_group(self, group: str) -> None:
        async def run_until_stopped() -> None:  # `asyncio.run` then cancels `task`, closing its connection
            task = asyncio.create_task(self._reconnect_forever(group))
            while not self._context.workers.stop_event.is_set():
                for finished_task in (await asyncio.wait([task], timeout=0.1))[0]:
                    finished_task.result()  # raises its exception

        asyncio.run(run_until_stopped())

    async def _reconnect_forever(self, group: str) -> None:
        while group == "time" and not self._simulation.is_available:
            await asyncio.sleep(0.05)
        while True:
            try:
                reason = await self._run_session(group)
            except ConnectionClosed as error:
                is_ping_timeout = error.sent and error.sent.code == CloseCode.INTERNAL_ERROR
                reason = "timed out" if is_ping_timeout else "connection closed"
            except (TimeoutError, asyncio.TimeoutError):
                reason = "timed out"
            except (OSError, WebSocketException) as error:
                reason = "connection refused" if isinstance(error, ConnectionRefusedError) else str(error)
            if reason:
                reason = reason.replace(self._address, self.name)
                self._context.report_disconnected(group, f"no connection to {self.name}: {reason}")
                await asyncio.sleep(RETRY_INTERVAL_S)

    async def _run_session(self, group: str) -> str:
        connection = await connect(
            self._address,
            subprotocols=SUBPROTOCOLS,
            compression=None,
            proxy=None,
            max_size=MAX_MESSAGE_BYTES,
            open_timeout=RESPONSE_TIMEOUT_S,
            ping_interval=PING_INTERVAL_S,
            ping_timeout=RESPONSE_TIMEOUT_S,
            close_timeout=0.2,
            logger=SILENT_LOGGER,
            create_connection=_QuickAckConnection,
        )
        try:
            session = _Session(self.name, group, connection, self._context, self._router, self._simulation)
            async with connection:
                with closing(session):
                    return await session.run()
        finally:
            connection.transport.abort()  # a cancellation during the closing handshake leaves it open


class _Session:
    """One connection, subscribed to the routes of one group in `CONNECTION_ROUTES`."""

    def __init__(
        self,
        source_name: str,
        group: str,
        connection: ClientConnection,
        context: SourceContext,
        router: TopicRouter,
        simulation: SimulatedTime,
    ) -> None:
        self._group, self._connection, self._context = group, connection, context
        self._router, self._simulation = router, simulation
        self._clock = context.create_connection_clock(source_name, simulation)
        self._decoders: dict[int, MessageDecoder] = {}  # by channel ID
        self._subscription_ids: dict[int, int] = {}  # by channel ID
        self._routes: dict[int, Route] = {}  # by subscription ID
        self._id_counter = count(1)
        self._unconfirmed_ids: set[int] = set()  # subscriptions that have not delivered a message yet
        self._retry_task: asyncio.Task[None] | None = None

    async def run(self) -> str:
        """Receive messages. Return why the server is unusable, or "" to reconnect and so drop a backlog."""
        await self._connection.ping()  # measures the round trip before any data arrives
        while not self._clock.has_backlog:
            message = await self._connection.recv()
            if isinstance(message, str):
                try:
                    self._handle_json(json.loads(message))
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    return "it does not use the Foxglove protocol"
                await self._update_subscriptions()
            else:
                self._handle_binary(message)
        return ""

    def close(self) -> None:
        if self._retry_task:
            self._retry_task.cancel()

    def _handle_binary(self, message: bytes) -> None:
        if len(message) == TIME_MESSAGE.size and message[0] == TIME_OPCODE:
            self._simulation.is_available = True
            if self._group == "time":
                self._simulation.update(TIME_MESSAGE.unpack(message)[1] / 1e9)
                self._context.track_simulation(self._simulation.value)
        elif len(message) >= DATA_HEADER.size and message[0] == DATA_OPCODE:
            _, subscription_id, stamp_ns = DATA_HEADER.unpack_from(message)
            self._unconfirmed_ids.discard(subscription_id)
            route = self._routes.get(subscription_id)
            # Prefer the bridge's own time to /clock, which may be delayed by a backlog.
            if route and not (route.kind is RouteKind.CLOCK and self._simulation.is_available):
                time = self._clock.map_stamp(route.topic, stamp_ns / 1e9, self._connection.latency)
                route.dispatch(time, message[DATA_HEADER.size :])

    def _handle_json(self, message: dict[str, Any]) -> None:
        if message["op"] == "serverInfo":
            self._context.report_connected(self._group)
        elif message["op"] == "advertise":
            for channel in message["channels"]:
                self._decoders[channel["id"]] = MessageDecoder(
                    channel["topic"],
                    channel["schemaName"],
                    channel["schema"] or None,
                    channel.get("schemaEncoding") or "ros2msg",
                    channel["encoding"],
                    warn=self._context.bus.warn_once,
                )
        elif message["op"] == "unadvertise":
            for channel_id in message["channelIds"]:
                self._decoders.pop(channel_id, None)
        elif message["op"] == "status" and message["level"] > 0:
            self._context.bus.warn_once(f"The bridge reports: {message['message']}")
            if self._unconfirmed_ids and (self._retry_task is None or self._retry_task.done()):
                self._retry_task = asyncio.create_task(self._retry_subscriptions(set(self._unconfirmed_ids)))

    async def _retry_subscriptions(self, subscription_ids: set[int]) -> None:
        """Resubscribe, since a bridge may reject a new channel and reports that only in free text."""
        await asyncio.sleep(RETRY_INTERVAL_S)
        with suppress(ConnectionClosed):  # `run` reports it
            await self._update_subscriptions(retry_ids=subscription_ids & self._unconfirmed_ids)

    async def _update_subscriptions(self, retry_ids: Container[int] = ()) -> None:
        channel_ids = {decoder: channel_id for channel_id, decoder in self._decoders.items()}
        routes = {
            channel_ids[route.decoder]: route
            for route in self._router.resolve_routes(channel_ids)
            if route.kind in CONNECTION_ROUTES[self._group]
        }
        removed_ids = [
            self._subscription_ids.pop(channel_id)
            for channel_id, subscription_id in list(self._subscription_ids.items())
            if channel_id not in routes or subscription_id in retry_ids
        ]
        new_ids = {
            channel_id: next(self._id_counter) for channel_id in routes.keys() - self._subscription_ids
        }
        self._subscription_ids |= new_ids
        self._unconfirmed_ids = self._unconfirmed_ids.difference(removed_ids).union(new_ids.values())
        self._routes = {self._subscription_ids[channel_id]: route for channel_id, route in routes.items()}
        if removed_ids:
            await self._connection.send(json.dumps({"op": "unsubscribe", "subscriptionIds": removed_ids}))
        if new_ids:
            entries = [{"id": new_id, "channelId": channel_id} for channel_id, new_id in new_ids.items()]
            await self._connection.send(json.dumps({"op": "subscribe", "subscriptions": entries}))
