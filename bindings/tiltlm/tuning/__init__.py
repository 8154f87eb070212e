"""Trying several strengths of a request's controls, and recommending one."""
