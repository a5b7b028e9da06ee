"""Kernel benchmarks. Each module but `harness` has `def cases() -> Iterator[Case]`."""
