"""The durable store and host-local snapshots. Use them through `Manager`."""

__all__: list[str] = []
