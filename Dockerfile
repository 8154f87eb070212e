# docker build --target cpu -t tiltlm .
# docker build --target cuda -t tiltlm:cuda .

FROM python:3.12-slim AS base
# gcc builds the C loops. On a GPU, Triton also needs it while the server runs.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 tiltlm && install -d -o tiltlm /cache
ENV PIP_NO_CACHE_DIR=1 HF_HOME=/cache/models TRITON_CACHE_DIR=/cache/kernels TILTLM_CACHE=/cache/tiltlm \
    TILTLM_HOST=0.0.0.0 TILTLM_PORT=8000 TILTLM_LOG_FORMAT=json
COPY constraints.txt /source/
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import os, urllib.request; urllib.request.urlopen('http://127.0.0.1:%s/health' % os.environ['TILTLM_PORT'])"]
ENTRYPOINT ["tiltlm"]
CMD ["serve"]

# PyPI's build of torch brings the CUDA libraries, and the host brings the driver.
FROM base AS cuda
RUN pip install -c /source/constraints.txt torch
COPY . /source
RUN pip install -c /source/constraints.txt "/source[serve]"
USER tiltlm

FROM base AS cpu
RUN pip install -c /source/constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
COPY . /source
RUN pip install -c /source/constraints.txt "/source[serve]"
USER tiltlm
