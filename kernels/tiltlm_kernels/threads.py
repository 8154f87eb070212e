"""The OpenMP controls of `native`, under their earlier names."""

from tiltlm_kernels import native

release_team, work_alone = native.release_omp_threads, native.disable_omp_threads
