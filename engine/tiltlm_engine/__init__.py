"""The decoding engine. Its modules are internal: programs import from `tiltlm`."""
