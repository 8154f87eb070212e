"""A peer engine in a process of its own, since its threads would slow torch's in a shared one."""

import os
import subprocess


class PeerProcess:
    """It answers the lines `prefill N` and `decode N` with `seconds S`."""

    def __init__(self, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # huge pages, as our weights have
        environment["GGML_NO_BACKTRACE"] = "1"  # or a setting that aborts would start a debugger
        self._process = subprocess.Popen(command, text=True, env=environment, **pipes)

    def seconds(self, command, tokens):
        print(command, tokens, file=self._process.stdin, flush=True)
        for line in self._process.stdout:  # the libraries print other lines too
            if line.startswith("seconds "):
                return float(line.split()[1])
        raise ChildProcessError(f"{self._process.args} ended with {self._process.wait()}")

    def close(self):
        self._process.kill()
        self._process.communicate()
