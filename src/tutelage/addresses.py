"""Which hosts are this machine alone."""

import sys
from ipaddress import ip_address

LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
ON_LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], LOOPBACK_INTERFACE)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
