"""Measure what the gateway, Redis and the scheduler add to a first token on an idle server.

    python -m benchmarks.idle_latency

The worker runs no model and its steps take no time, so nearly all of the time is theirs.
"""

import argparse
import json
import socket
import statistics
import time
from urllib.parse import urlsplit

from benchmarks.gateway_capacity import KEY, Load, http_message
from tests.support.fleet import Fleet
from tests.support.processes import wait_until

ONE_STREAM = Load(callers=1, requests_each=1, tokens_each=1, stream=True, step_ms=0)
WARM_UP, PAUSE_S = 20, 0.02


def first_token_ms(connection, message):
    started, first, reply = time.perf_counter(), None, b""
    connection.sendall(message)
    while not reply.endswith(b"\r\n0\r\n\r\n"):
        reply += (piece := connection.recv(65_536))
        if not (piece and reply.startswith(b"HTTP/1.1 200")):
            raise RuntimeError(f"The gateway answered {reply!r}.")
        if first is None and b'"token_ids"' in reply:
            first = time.perf_counter()
    return 1000 * (first - started)


def measure(probes):
    with Fleet(prints_logs=False) as fleet:
        fleet.add_replica("--instant", "--step-ms", ONE_STREAM.step_ms).wait_until_serving()
        gateway = fleet.add_gateway(api_keys=f"{KEY} tenant")
        wait_until(lambda: gateway.answers("/readyz"))
        address, message, times = urlsplit(gateway.url), http_message(ONE_STREAM, fleet.name), []
        with socket.create_connection((address.hostname, address.port)) as connection:
            for _ in range(WARM_UP + probes):
                time.sleep(PAUSE_S)
                times.append(first_token_ms(connection, message))
    cuts = statistics.quantiles(times[WARM_UP:], n=100)
    return {"p50_ms": round(cuts[49], 2), "p99_ms": round(cuts[98], 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--probes", type=int, default=500)
    print(json.dumps(measure(parser.parse_args().probes)))


if __name__ == "__main__":
    main()
