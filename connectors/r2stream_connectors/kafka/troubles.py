"""What a source cannot read, in words, once that has lasted longer than a failover does."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable

from kafka import TopicPartition

from r2stream.errors import log
from r2stream_connectors.kafka.backlog import Backlog
from r2stream_connectors.kafka.client import in_words
from r2stream_connectors.kafka.messages import lane_name
from r2stream_connectors.kafka.seam import NO_LEADER, RawConsumer

# A cluster takes 9 s by default to notice that a broker has died, and to move its partitions.
GRACE_S = 15.0
# A quota or a slow link can rightly hold a fetch for much longer.
_STARVED_GRACES = 8
# While a partition is silent, metadata is asked for every second, so a live cluster is never this quiet.
_UNHEARD_S = 10.0
_NAMED_PARTITIONS = 10
# By default a broker lets no transaction last over 15 minutes.
HANGING_S = 960.0


def _listed(partitions: Collection[TopicPartition]) -> str:
    names = ", ".join(lane_name(*partition) for partition in sorted(partitions)[:_NAMED_PARTITIONS])
    more = len(partitions) - _NAMED_PARTITIONS
    return f"{names} and {more:,} more" if more > 0 else names


class _Lasting[T]:
    """Which of the things that are so now have been so for a while."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since_s: dict[T, float] = {}

    def among(self, present: Iterable[T]) -> list[T]:
        now_s = time.monotonic()
        self._since_s = {each: self._since_s.get(each, now_s) for each in present}
        return [each for each, since_s in self._since_s.items() if now_s >= since_s + self._seconds]


class Troubles:
    def __init__(self, consumer: RawConsumer, servers: str) -> None:
        self._consumer, self._servers = consumer, servers
        self._silent = _Lasting[TopicPartition](GRACE_S)
        self._starved = _Lasting[TopicPartition](_STARVED_GRACES * GRACE_S)
        self._leading = _Lasting[tuple[TopicPartition, int]](GRACE_S / 3)
        self._hanging = _Lasting[tuple[TopicPartition, int]](HANGING_S)
        self._blame: dict[TopicPartition, int] = {}
        self._registry = _Lasting[str](GRACE_S)
        self._was_troubled = False

    def update(self, backlog: Backlog, registry: str) -> dict[str, str]:
        """`registry` says why it is unavailable, if it is."""
        troubles = dict.fromkeys(self._registry.among(["registry"] if registry else ()), registry)
        silent = set(backlog.silent)
        if starved := self._starved.among(() if registry else backlog.starved() - silent):
            troubles["stalled partitions"] = (
                f"Kafka at {self._servers} answers, but sends none of the records waiting in {_listed(starved)}. "
                "If this client has a quota, raise it, or lower the Kafka setting fetch_max_bytes"
            )
        if hanging := self._hanging.among(backlog.locked()):
            troubles["open transactions"] = (
                f"an open transaction has kept the records of {_listed([each for each, _ in hanging])} unreadable for "
                f"{HANGING_S / 60:.0f} minutes. If it hangs, abort it with kafka-transactions.sh"
            )
        by_leader = defaultdict(list)
        for partition, leader in self._blamed(silent).items():
            by_leader[leader].append(partition)
        if by_leader and self._consumer.last_heard_s() < time.monotonic() - _UNHEARD_S:
            why = self._why(max(by_leader))
            troubles["Kafka"] = f"Kafka at {self._servers} is unreachable; waiting for it{why}"
        else:
            troubles |= self._without_leaders(by_leader.pop(NO_LEADER, []))
            for leader, own in by_leader.items():
                broker = f"Kafka broker {leader} at {self._consumer.address(leader)}"
                waiting = f"waiting for it, to read {_listed(own)}{self._why(leader)}"
                troubles[f"broker {leader}"] = f"{broker} is unreachable; {waiting}"
        if self._was_troubled and not troubles:
            log.warning("all that was awaited to read Kafka at %s is back", self._servers)
        self._was_troubled = bool(troubles)
        return troubles

    def _blamed(self, silent: set[TopicPartition]) -> dict[TopicPartition, int]:
        """The leader of each that has been silent for long. One that has just taken over gets time to answer."""
        leaders = {partition: self._consumer.leader(partition) for partition in silent}
        leaders |= self._blame | dict(self._leading.among(leaders.items()))
        self._blame = {partition: leaders[partition] for partition in self._silent.among(silent)}
        return self._blame

    def _why(self, leader: int) -> str:
        failure = self._consumer.last_failure(leader)
        return f" ({in_words(failure, self._consumer.config)})" if failure else ""

    def _without_leaders(self, partitions: list[TopicPartition]) -> dict[str, str]:
        troubles = {}
        for topic in {partition.topic for partition in partitions}:
            own = [partition for partition in partitions if partition.topic == topic]
            leaderless = f"there is no leader for {_listed(own)} at {self._servers}; waiting for one"
            gone = f'topic "{topic}" is gone from {self._servers}, or this user has lost its Read ACL'
            troubles[f"topic {topic}"] = leaderless if self._consumer.known_partitions(topic) else gone
        return troubles
