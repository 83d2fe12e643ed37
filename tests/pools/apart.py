"""Serve prompts from pools in which each rank has a network of its own, as a pod does.

Run it under `unshare --map-root-user --net`, so that none of these addresses is the machine's.
"""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from headrace import Executor
from tests.support.backends import UCX_OVER_TCP
from tests.support.fleet import Fleet
from tests.support.processes import wait_until
from tests.support.ranks import RankedReplica, add_forked

HUB = "10.0.0.1"
# Without one, a bridge takes its lowest port's, and a new port can cut open connections.
HUB_MAC = "02:00:00:00:00:01"
SETTINGS = {
    "device": "cpu",
    "cpu_threads": 1,
    "kv_cache_tokens": 1024,
    "max_seq_len": 256,
    "plan_secret": "the same for both pools",
    "handover_min_tokens": 0,
    "lease_s": 30,
    "rank_timeout_s": 60,
    "kv_silence_s": 60,
    "GLOO_SOCKET_IFNAME": "eth0",
    "UCX_TLS": UCX_OVER_TCP,  # or it would find that they share memory
}


def ip(commands, *prefix):
    subprocess.run([*prefix, "ip", "-batch", "-"], input=commands, text=True, check=True)


@contextmanager
def network(address):
    """Gives the path of a namespace that is joined to the hub."""
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        path, end = Path(f"/proc/{holder.pid}/ns/net"), f"to{holder.pid}"
        wait_until(lambda: path.readlink() != Path("/proc/self/ns/net").readlink())
        ip(f"link add {end} up master hub type veth peer name eth0 netns {holder.pid}")
        inside = f"link set lo up\nlink set eth0 up\naddress add {address}/24 dev eth0"
        ip(inside, "nsenter", f"--net={path}")
        yield path


def add_replica(fleet, networks, model, addresses, **settings):
    """Its scheduler is beside its first rank."""
    settings |= SETTINGS | {"redis_url": fleet.redis_url.replace("127.0.0.1", HUB)}
    settings |= {"MASTER_ADDR": addresses[0], "plan_address": f"tcp://{addresses[0]}:5570"}
    pods = [
        {"RANK": rank, "kv_host": each, "NETWORK_NAMESPACE": networks.enter_context(network(each))}
        for rank, each in enumerate(addresses)
    ]
    ranks = [add_forked(fleet, "worker", model, **settings | pod) for pod in pods]
    return RankedReplica(add_forked(fleet, "scheduler", fleet.name, **settings | pods[0]), ranks)


def serve(model, transport, prompts):
    ip(f"link add hub address {HUB_MAC} up type bridge")
    ip(f"link set lo up\naddress add {HUB}/24 dev hub")
    open_redis = "--bind", "127.0.0.1", HUB, "--protected-mode", "no"
    with ExitStack() as networks, Fleet(*open_redis) as fleet:
        replicas = [
            add_replica(fleet, networks, model, addresses, kv_transport=transport, **own)
            for addresses, own in [
                (["10.0.0.2", "10.0.0.3"], {"role": "context", "tp": 2}),
                (["10.0.0.4", "10.0.0.5"], {"role": "generation", "pp": 2}),
            ]
        ]
        for replica in replicas:
            replica.wait_until_serving()
        with Executor.connect(fleet.redis_url, fleet.name) as executor:
            asked = {"ignore_eos": True, "output": {"perf_metrics": True}}
            outputs = executor.generate(prompts, 8, progress=False, **asked)
    return [(each.token_ids, each.perf_metrics.kv_transfer_bytes) for each in outputs]


if __name__ == "__main__":
    print("\n" + json.dumps(serve(*json.loads(sys.argv[1]))))
