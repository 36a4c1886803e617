"""The one place that a send may reach without TLS."""

from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    """Judge the host by its spelling alone, since DNS could change before we connect."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
