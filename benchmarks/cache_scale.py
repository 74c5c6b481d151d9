"""The cache at fleet scale, on a Redis that this starts: size, lookups, status, a crowd of runtimes, and outages.

    python -m benchmarks.cache_scale [--snapshot FILE] [--records 1000000] [--runtimes 256] [PART...]

The records are copies of those in the snapshot, each under a problem of its own; without one they are made up.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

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
        print("Records: made up, with two cuBLASLt plans each and no attachment")
        return [tuned(gemm(), H200, [CublasLtPlan(66, tile, 35, cluster_shape=3) for tile in (23, 24)])]
    with Snapshot(path) as snapshot:
        samples = [
            snapshot.with_attachments(each) for known in snapshot.targets() for each in snapshot.records(known.id)
        ]
    print(f"Records: copies of the {len(samples)} in {path.name}")
    return samples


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


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def lookup_us(source, records, at_once):
    draw = random.Random(0)
    asked = [[gemm(draw.randint(1, records)) for _ in range(at_once)] for _ in range(200 if at_once > 1 else 5000)]
    assert all(isinstance(found, Record) for found in source.fetch(asked[0]))
    return statistics.median(seconds(source.fetch, problems) for problems in asked) * 1e6


def growth(folder, samples, options):
    """Lookups and status against the number of records. Both servers are timed in turn, so that load hits both."""
    with serving(folder, samples) as (small, _), serving(folder, samples) as (large, client):
        fill(client, samples, range(101, options.records + 1))
        sources = {100: small.url, options.records: large.url}
        for records, url in [*sources.items()] * 2:
            source = PlanSource(settings.load(url), TARGET)
            command = [sys.executable, "-m", "pretune", "status", "--url", url]
            status_s = statistics.median(
                seconds(subprocess.run, command, check=True, capture_output=True) for _ in range(5)
            )
            times = f"1 lookup {lookup_us(source, records, 1):.0f} us, 200 {lookup_us(source, records, 200):.0f} us"
            print(f"{records:>9} records: {times}; `pretune status` {status_s:.2f} s")
        print(f"Redis holds them in {client.info()['used_memory'] / 1e6:.0f} MB")
        path = folder / "all.snapshot"
        export_s = seconds(export_snapshot, PlanStore(client), path)
    config = settings.Settings(None, None, folder, path, "")
    open_ms = seconds(PlanSource, config, TARGET) * 1e3
    one_us = lookup_us(PlanSource(config, TARGET), options.records, 1)
    size = f"{path.stat().st_size / 1e6:.0f} MB"
    print(f"Their snapshot: {size}, written in {export_s:.0f} s, opened in {open_ms:.1f} ms, 1 lookup {one_us:.0f} us")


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
    print(f"A record: {own:.0f} bytes packed, {record:.0f} in Redis, and {attached:.0f} of attachments on average")
    print(f"A full list of misses: {full / 1e6:.1f} MB. An idle connection: {connection:.0f} bytes")
    print(f"Redis's CPU: {start_s * 1e6:.0f} us to serve 200 records, {note_s * 1e6:.0f} us for a batch of counts\n")
    print("| GPUs | records | record memory | with attachments | connections | all start at once | counts, of a core |")
    print("| --- " * 7 + "|")
    for gpus, records in ((10, 1000), (100, 10_000), (1000, 100_000), (10_000, 1_000_000)):
        memory = [
            f"{size / 1e6:,.1f} MB" for size in (records * record, records * (record + attached), gpus * connection)
        ]
        load = f"{gpus * start_s * 1e3:,.0f} ms | {gpus * note_s / 10:.2%}"
        print(f"| {gpus:,} | {records:,} | {' | '.join(memory)} | {load} |")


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
    certificates = make_certificates(folder / "tls")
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
        outcome = f"{sum(served)} of {options.runtimes} runtimes got all 200 plans"
        print(f"{name}: {outcome}, the slowest in {max(times):.2f} s, while {meanwhile} records were published")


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
    def report(name, url):
        times = [whole_life_ms(url) for _ in range(10)]
        print(f"{name}: median {statistics.median(times):.0f} ms, worst of 10 {max(times):.0f} ms")

    with serving(folder, samples) as (server, _):
        with Relay(server) as relay:
            source = PlanSource(settings.load(relay.url), TARGET)
            source.fetch(MODEL)
            print(f"Round trips from a cold start to 200 records: {relay.round_trips}, of which the login is 1")
            reset()
            relay.drip = (1, 0.01)
            report("trickling", relay.url)
        report("healthy", server.url)
        with server.paused():
            report("silent", server.url)
        server.stop()
        report("dead", server.url)


PARTS = {part.__name__: part for part in (outages, crowd, sizing, growth)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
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
            print(f"\n## {name}", flush=True)
            PARTS[name](Path(folder), samples, options)


if __name__ == "__main__":
    main()
