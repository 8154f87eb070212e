"""What `tiltlm bench` and the suites in benchmarks/ measure with. Not part of the Python API."""
