"""`tiltlm tune`: tries several strengths of a request's controls, and recommends one."""
