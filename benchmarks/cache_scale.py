"""The cache at fleet scale, on a Redis that this starts: size, lookups, status, a crowd of runtimes, and outages.

    python -m benchmarks.cache_scale [--snapshot FILE] [--records 1000000] [--runtimes 256] [PART...]

The records are copies of those in the snapshot, each under a problem of its own; without one they are made up.
"""

import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from benchmarks.common import parser_for, pretune_output, seconds
from benchmarks.saving import save
from pretune import settings
from pretune.cache import keys, misses
from pretune.cache.connection import connect
from pretune.cache.plans import PlanStore
from pretune.cache.reading import batches
from pretune.cache.snapshot import Snapshot
from pretune.cache.transfer import export_snapshot
from pretune.runtime.source import PlanSource, reset
from pretune.schema import wire
from pretune.schema.plan import CublasLtPlan
from pretune.schema.problem import problem_key
from pretune.schema.record import Record, Tuned
from pretune.schema.target import Target, TargetInfo
from tests.support.records import H200, gemm, tuned
from tests.support.redis_relay import Relay
from tests.support.redis_server import RedisServer
from tests.support.redis_tls import make_certificates

TARGET = Target.parse(H200)
MODEL = [gemm(m) for m in range(1, 201)]  # what one runtime asks for
FORK = multiprocessing.get_context("fork")


def load_samples(path):
    if path is None:
        return [tuned(gemm(), H200, [CublasLtPlan(66, tile, 35, cluster_shape=3) for tile in (23, 24)])]
    with Snapshot(path) as snapshot:
        return [snapshot.with_attachments(each) for known in snapshot.targets() for each in snapshot.records(known.id)]


def copies(samples, sizes):
    for m, sample in zip(sizes, itertools.cycle(samples)):
        yield replace(sample.record, problem=gemm(m), target=H200)


def fill(client, samples, sizes):
    """Straight into the hash, which is several times quicker than publishing."""
    PlanStore(client).add_target(TargetInfo(TARGET))
    for batch in batches(copies(samples, sizes), 1000):
        client.hset(keys.plans(H200), mapping={problem_key(each.problem): wire.pack(each) for each in batch})


@contextmanager
def serving(folder, samples, *config, tls=False, options=""):
    with RedisServer(Path(tempfile.mkdtemp(dir=folder)), "appendonly no", *config, tls=tls) as server:
        server.url += options
        with server.client() as client:
            fill(client, samples, range(1, 101))
            yield server, client
        reset()


def lookup_us(source, records, at_once):
    draw = random.Random(0)
    asked = [[gemm(draw.randint(1, records)) for _ in range(at_once)] for _ in range(200 if at_once > 1 else 5000)]
    assert all(isinstance(found, Record) for found in source.fetch(asked[0]))
    return statistics.median(seconds(source.fetch, problems) for problems in asked) * 1e6


def growth(folder, samples, options):
    """Lookups and status against the number of records. Both servers are timed in turn, so that load hits both.

    The first of the two rounds warms up.
    """
    with serving(folder, samples) as (small, _), serving(folder, samples) as (large, client):
        fill(client, samples, range(101, options.records + 1))
        figures = {}
        for name, records, url in [("few", 100, small.url), ("many", options.records, large.url)] * 2:
            source = PlanSource(settings.load(url), TARGET)
            status_s = statistics.median(seconds(pretune_output, "status", "--url", url) for _ in range(5))
            figures[name] = {"records": records, "status_s": round(status_s, 2)}
            figures[name]["lookup_us"] = round(lookup_us(source, records, 1))
            figures[name]["lookups_200_ms"] = round(lookup_us(source, records, 200) / 1e3, 1)
        figures["redis_mb"] = round(client.info()["used_memory"] / 1e6)
        path = folder / "all.snapshot"
        export_s = seconds(export_snapshot, PlanStore(client), path)
    config = settings.Settings(None, None, folder, path, "")
    open_ms = seconds(PlanSource, config, TARGET) * 1e3
    one_us = lookup_us(PlanSource(config, TARGET), options.records, 1)
    snapshot = {"mb": round(path.stat().st_size / 1e6), "write_s": round(export_s), "open_ms": round(open_ms, 1)}
    return figures | {"snapshot": snapshot | {"lookup_us": round(one_us)}}


def sizing(folder, samples, options):
    with serving(folder, samples) as (server, client):

        def used(what):
            info = client.info()
            return info["used_memory"] if what == "bytes" else info["used_cpu_sys"] + info["used_cpu_user"]

        def cost(what, times, work):
            before = used(what)
            work()
            return (used(what) - before) / times

        own = statistics.mean(len(wire.pack(each.record)) for each in samples)
        copied = statistics.mean(len(wire.pack(each)) for each in copies(samples, range(1, len(samples) + 1)))
        record = cost("bytes", 20_000, lambda: fill(client, samples, range(101, 20_101))) * own / copied
        attached = statistics.mean(sum(map(len, each.attachments.values())) for each in samples)
        full = cost("bytes", 1, lambda: misses.note(client, H200, {gemm(m): 1 for m in range(1, 10_001)}))
        source = PlanSource(settings.load(server.url), TARGET)
        start_s = cost("cpu", 500, lambda: [source.fetch(MODEL) for _ in range(500)])
        note_s = cost("cpu", 2000, lambda: [(source.count("hits"), source.flush()) for _ in range(2000)])
        crowd = [connect(server.url) for _ in range(200)]
        connection = cost("bytes", len(crowd), lambda: ([each.ping() for each in crowd], time.sleep(5)))
    sizes = {"packed": own, "in_redis": record, "attached": attached, "misses": full, "connection": connection}
    return {
        "records": len(samples),
        "bytes": {name: round(size) for name, size in sizes.items()},
        "cpu_us": {"serve_200": round(start_s * 1e6), "counts": round(note_s * 1e6)},
    }


def runtime(url, start, results):
    warnings.simplefilter("ignore")
    os.read(start, 1)
    began = time.perf_counter()
    found = PlanSource(settings.load(url), TARGET).fetch(MODEL)
    results.put((all(isinstance(each, Record) for each in found), time.perf_counter() - began))
    time.sleep(600)  # ending a process takes more of the cores than its lookup did


def publisher(url, samples, published):
    store = PlanStore(connect(url, 60))
    for record in copies(samples, itertools.cycle(range(1, 401))):  # half are retunes of what the runtimes ask for
        store.publish(Tuned(record), replace=True)
        published.value += 1


def crowd(folder, samples, options):
    certificates, figures = make_certificates(folder / "tls"), {"runtimes": options.runtimes}
    secure = {"tls": True, "options": f"?password=crowd&ssl_ca_certs={certificates.ca}"}
    for name, config, kind in (("plain", (), {}), ("TLS", ("requirepass crowd", *certificates.config()), secure)):
        with serving(folder, samples, *config, **kind) as (server, client):
            fill(client, samples, range(101, 201))
            (start, go), results, published = os.pipe(), FORK.SimpleQueue(), FORK.Value("i", 0, lock=False)
            processes = [
                FORK.Process(target=runtime, args=(server.url, start, results)) for _ in range(options.runtimes)
            ]
            processes.append(FORK.Process(target=publisher, args=(server.url, samples, published)))
            for process in processes:
                process.start()
            time.sleep(2)
            before = published.value
            os.write(go, bytes(options.runtimes))
            served, times = zip(*(results.get() for _ in range(options.runtimes)), strict=True)
            meanwhile = published.value - before
            for process in processes:
                process.kill()
                process.join()
        figures[name] = {"got_all": sum(served), "slowest_s": round(max(times), 2), "published": meanwhile}
    return figures


def whole_life_ms(url):
    """From making a source to its last flush, with 100 lookups that each note a miss."""
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        source = PlanSource(settings.load(url), TARGET)
        for problem in MODEL[:100]:
            source.fetch([problem])
            source.note_miss(problem)
    reset()
    return (time.perf_counter() - start) * 1e3


def outages(folder, samples, options):
    figures = {}

    def report(name, url):
        times = [whole_life_ms(url) for _ in range(10)]
        figures[name] = {"median_ms": round(statistics.median(times)), "worst_ms": round(max(times))}

    with serving(folder, samples) as (server, _):
        with Relay(server) as relay:
            source = PlanSource(settings.load(relay.url), TARGET)
            source.fetch(MODEL)
            figures["round_trips"] = relay.round_trips  # from a cold start to 200 records, with the login
            reset()
            relay.drip = (1, 0.01)
            report("trickling", relay.url)
        report("healthy", server.url)
        with server.paused():
            report("silent", server.url)
        server.stop()
        report("dead", server.url)
    return figures


PARTS = {part.__name__: part for part in (outages, crowd, sizing, growth)}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    parser.add_argument("--snapshot", type=Path)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--runtimes", type=int, default=256)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {min(unknown)}")
    samples = load_samples(options.snapshot)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts or PARTS:
            save("cache_scale", name, PARTS[name](Path(folder), samples, options))


if __name__ == "__main__":
    main()
