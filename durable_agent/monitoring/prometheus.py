"""The figures as a Prometheus collector. It needs the `prometheus` extra."""

from collections.abc import Iterator

from prometheus_client import registry
from prometheus_client.core import GaugeMetricFamily, Metric

from durable_agent import db
from durable_agent.monitoring import figures


class Collector(registry.Collector):
    """The metrics as a Prometheus collector, for a registry of your own.

    Every process gives the same figures, so scrape any one and add none up.
    """

    def describe(self) -> list[Metric]:
        """Without this, registering it would query the database."""
        return []

    def collect(self) -> Iterator[Metric]:
        try:
            gauges = list(figures.gauges())
        finally:
            # Prometheus's own server scrapes in threads that no request of Django's tidies up.
            if not (connection := db.connection()).in_atomic_block:
                connection.close_if_unusable_or_obsolete()
        for gauge in gauges:
            family = GaugeMetricFamily(f"durable_{gauge.name}", gauge.help, labels=gauge.labels)
            for labels, value in gauge.values.items():
                family.add_metric([str(label) for label in labels], value)
            yield family
