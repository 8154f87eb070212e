"""The measurement code behind `tiltlm bench` and the suites in benchmarks/. Not part of the Python API."""
