"""Private services in a scratch folder, shared by the demo, the tests and the benchmarks."""
