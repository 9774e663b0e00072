"""Starts Ray on the loopback address, prints that address, and stops it when standard input closes."""

import sys

import ray

context = ray.init(
    "local", _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1], include_dashboard=False, log_to_driver=False
)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
