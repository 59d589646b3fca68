"""Benchmarks of millrun beside its peers, with the answers compared. Start them with `benches/run`."""
