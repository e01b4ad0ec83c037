"""Times whole `step()` calls beside their peers. docs/benchmarks.md gives the method."""
