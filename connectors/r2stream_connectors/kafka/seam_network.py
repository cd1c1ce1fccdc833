"""The uses of kafka-python's private parts that sources and sinks share; `seam` has those for reading.

The client picks brokers at random, and gives each its whole timeout. So one broker that accepts
connections and never answers would hold up the start, and the news that its partitions have moved.
"""

import time
import traceback
from contextlib import suppress
from functools import partial
from ssl import SSLWantReadError
from typing import Any

from kafka import KafkaProducer, errors
from kafka.future import Future
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector
from kafka.protocol.metadata import MetadataRequest

# A broker may hold a fetch for `fetch_max_wait_ms`. This much later, it is stalled.
_STALLED_S = 1.0
_METADATA_TIMEOUT_S = 3.0
_RACE_STEP_S = 0.005
_RACERS = 3
_SENDER_PAUSE_MS = 50
_WRITE, _DESCRIBE = 4, 8
# More than a TLS record, so that none is left half read.
_READ_BYTES = 1 << 16


def side_node(broker: int) -> str:
    """The name of a second connection to a broker, on which no fetch is in the way."""
    return f"offsets-{broker}"


def _read_in_bulk(connection: Any, start: Any, transport: Any) -> None:
    """The client reads 4 kB at a time, retaking the GIL for each, and copies a response five times.

    It also drops what it reads together with a hang-up, which is how a broker refuses a login.
    """
    start(transport)
    parser = connection.parser
    read_or_explain, decode = transport._sock_recv, parser._process_response

    def read() -> tuple[Any, Any]:
        try:
            if parser._receiving:  # All but a response's last byte, which the parser must see arrive.
                frame = parser._rbuffer
                with memoryview(frame)[:-1] as room:
                    receive = transport._sock.recv_into
                    while frame.tell() < len(room) and (count := receive(room[frame.tell() :])):
                        frame.seek(frame.tell() + count)
            data = transport._sock.recv(_READ_BYTES)
        except BlockingIOError, SSLWantReadError:
            return b"", None
        except OSError:
            data = b""
        return (data, None) if data else read_or_explain()

    transport._sock_recv, parser._process_response = read, lambda frame: decode(_Frame(frame))


class _Frame:
    def __init__(self, frame: Any) -> None:
        self._frame, self.seek, self.tell = frame, frame.seek, frame.tell

    def read(self, size: int | None = None) -> Any:
        return memoryview(self._frame)[self.tell() :] if size is None else self._frame.read(size)


class Connections(KafkaConnectionManager):  # type: ignore[misc]
    def __init__(self, net: Any, failures: list[Exception], **settings: Any) -> None:
        """`failures` is kept to the last of each kind, since the client tells them only to its log."""
        super().__init__(net, **settings)
        self._failures = failures
        self._held_s = settings.get("fetch_max_wait_ms", 0) / 1000
        self._metadata_timeout_s = _METADATA_TIMEOUT_S
        self.last_failures: dict[Any, Exception] = {}

    def get_connection(self, node_id: Any, *arguments: Any, **options: Any) -> Any:
        is_new = node_id not in self._conns
        connection = super().get_connection(node_id, *arguments, **options)
        if is_new:
            connection.init_future.add_callback(self._connected, node_id)
            connection.close_future.add_errback(self._failed, node_id)
            connection.connection_made = partial(_read_in_bulk, connection, connection.connection_made)
            connection._request_timed_out = partial(self._time_out, connection, connection._request_timed_out)
        return connection

    async def _build_transport(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super()._build_transport(*arguments, **options)
        except errors.KafkaError as error:
            # The client leaves each failed socket to the garbage collector, and an outage piles them up.
            for each in filter(None, (error, error.__context__)):
                traceback.clear_frames(each.__traceback__)
            raise

    def _connected(self, node_id: Any, _: object) -> None:
        self.last_failures.pop(node_id, None)
        if self.connection_delay("metadata"):
            self.reset_backoff("metadata")
            self.cluster.request_update()

    def _failed(self, node_id: Any, error: Exception) -> None:
        if error.args or not isinstance(error, errors.KafkaConnectionError):  # Or else we hung up.
            self.last_failures[node_id] = error
            self._failures[:] = [*(each for each in self._failures if type(each) is not type(error)), error]

    def _time_out(self, connection: Any, close: Any, future: Any, sent_s: float, due_s: float) -> None:
        """On a slow link, a large answer would otherwise be cut off and asked for again, for ever."""
        if future.is_done or connection.closed:
            return
        quiet_until_s = connection.transport.last_read + due_s - sent_s
        if quiet_until_s > time.monotonic():
            self._net.call_at(quiet_until_s, lambda: self._time_out(connection, close, future, sent_s, due_s))
        else:
            close(future, sent_s, due_s)

    def send(self, request: Any, node_id: Any = None, request_timeout_ms: float | None = None) -> Any:
        try:
            if not (isinstance(request, MetadataRequest) and len(self.cluster.brokers()) > 1):
                return super().send(request, node_id, request_timeout_ms)
            answer = super().send(request, node_id, 1000 * (self._held_s + self._metadata_timeout_s))
            return answer.add_both(self._pace_metadata, time.monotonic())
        except errors.UnknownBrokerIdError:  # A leader's name can reach us before its address.
            return Future().failure(errors.StaleMetadata())

    def _pace_metadata(self, sent_s: float, _: object) -> None:
        """Another broker is soon asked instead. But if all are slow, they must get the time that they need."""
        longest_s = self.config["request_timeout_ms"] / 1000
        self._metadata_timeout_s = max(min(2 * (time.monotonic() - sent_s), longest_s), _METADATA_TIMEOUT_S)

    def _is_answering(self, connection: Any) -> bool:
        waiting = connection.in_flight_requests
        is_stalled = waiting and time.monotonic() > waiting[0][2] + self._held_s + _STALLED_S
        return bool(connection.connected and not connection.paused and not is_stalled)

    def least_loaded_node(self) -> Any:
        """The broker to ask for metadata. If none is known to answer, a few race, and the caller tries again."""
        brokers = [broker.node_id for broker in self.cluster.brokers()]
        if len(brokers) < 2:
            return super().least_loaded_node()
        connections = list(filter(None, map(self._conns.get, (*brokers, *map(side_node, brokers)))))
        if answering := list(filter(self._is_answering, connections)):
            best = min(answering, key=lambda each: (bool(each.in_flight_requests), -each.transport.last_read))
            return best.node_id
        untried = [node for node in brokers if node not in self._conns and not self.connection_delay(node)]
        for node in untried[:_RACERS]:
            with suppress(errors.KafkaError):
                self.get_connection(node)
        # On a slow link all may be busy with large fetches, and waiting in line is the only way.
        stalled_s = time.monotonic() - _STALLED_S
        reading = (each for each in connections if each.connected and not each.paused)
        return next((each.node_id for each in reading if each.transport.last_read > stalled_s), None)

    async def _do_bootstrap(self, deadline_s: float | None) -> Any:
        seeds = self.cluster.bootstrap_brokers()
        if len(seeds) > 1 and deadline_s is not None:
            options = {"pop_on_close": False, "refresh_metadata_on_err": False}
            racers = [self.get_connection(seed.node_id, **options) for seed in seeds]
            while time.monotonic() < deadline_s:
                if any(each.connected for each in racers) or all(each.closed for each in racers):
                    break
                await self._net.sleep(_RACE_STEP_S)
            winners = [seed for seed, racer in zip(seeds, racers, strict=True) if racer.connected][:1]
            for seed in seeds:
                if seed not in winners:
                    self._conns.pop(seed.node_id).close()
            self.cluster.bootstrap_brokers = lambda: winners or seeds
        return await super()._do_bootstrap(deadline_s)


class Network:
    """The `kafka_client` setting for one client. It outlives a constructor that fails, to say why and clean up."""

    def __init__(self) -> None:
        self.failures: list[Exception] = []
        self._client: Any = None

    def __call__(self, **settings: Any) -> Any:
        net = NetworkSelector(**settings)
        self._client = KafkaNetClient(net, Connections(net, self.failures, **settings))
        return self._client

    def close(self) -> None:
        if self._client:
            self._client._net.stop()
            self._client.close()


class Producer(KafkaProducer):  # type: ignore[misc]
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # Its thread takes these seconds for milliseconds, and so spins while a broker is away.
        self._sender._client.connection_delay = lambda _node: _SENDER_PAUSE_MS

    def is_flushed(self, timeout_s: float) -> bool:
        try:
            super().flush(timeout_s)
        except errors.KafkaTimeoutError, errors.UnknownError:  # The latter when it splits a batch.
            return False
        return True

    def flush(self, timeout: float | None = None) -> None:
        """Only `close` calls this, which would never get past messages that are stuck."""

    def is_denied(self, topic: str, timeout_s: float) -> bool:
        """Whether the broker says, before anything is written, that this user may not write the topic."""
        manager = self._sender._client._manager
        request = MetadataRequest(
            topics=[MetadataRequest.MetadataRequestTopic(name=topic)],
            allow_auto_topic_creation=False,
            include_cluster_authorized_operations=False,
            include_topic_authorized_operations=True,
        )
        answer, deadline_s = manager.call_soon(manager.send, request), time.monotonic() + timeout_s
        while not answer.is_done and time.monotonic() < deadline_s:
            time.sleep(_RACE_STEP_S)
        # Brokers that do not say list nothing, not even the Describe that they have just allowed.
        allowed = (answer.succeeded() and answer.value.topics[0].authorized_operations) or ()
        return _DESCRIBE in allowed and _WRITE not in allowed
