import json
import random
import time

from tests.support.command import Running, counts, r2stream

KILLS = 20


def crash_repeatedly(topics, command, state, messages, between=lambda: None, **options):
    """Trickle (topic, record) pairs in, kill -9 the command at random moments in its work, then drain.

    A record that is only an id is its tombstone.
    """
    rng, producer = random.Random(0), topics.producer(linger_ms=1)
    share = -(-len(messages) // KILLS)
    for start in range(0, len(messages), share):
        part, before = messages[start : start + share], counts(state)
        with Running(*command, **options) as run:
            kill_at = rng.randrange(len(part) // 4, len(part))
            for number, (topic, record) in enumerate(part):
                if isinstance(record, str):
                    producer.produce(topic, None, record)
                else:
                    producer.produce(topic, json.dumps(record), str(record.get("id", number)))
                if number == len(part) // 4:
                    producer.flush()
                    run.until(lambda before=before: counts(state) != before)
                elif len(part) // 4 < number < kill_at and number % 10 == 0:
                    time.sleep(0.012)
                if number == kill_at:
                    run.process.kill()
        producer.flush()
        between()
    r2stream(*command, "--drain", **options)
