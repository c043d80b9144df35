# From the repository's root:
#   docker build -f docker/Dockerfile -t motet .
#   docker build -f docker/Dockerfile -t motet:cpu --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu .
# torch's default wheels bring their CUDA 13 libraries, so the host needs only a driver, 580 or later.
# For an older driver, use TORCH_INDEX=https://download.pytorch.org/whl/cu126.
FROM python:3.11.13-slim-bookworm

# Triton compiles a small C launcher for its kernels when the server starts.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --create-home motet

RUN python3 -m venv /opt/motet
ENV PATH=/opt/motet/bin:$PATH
WORKDIR /opt/motet/src

# torch has a layer of its own, which a change to motet leaves alone.
ARG TORCH_INDEX=
COPY constraints.txt ./
RUN pip install --no-cache-dir -c constraints.txt ${TORCH_INDEX:+--extra-index-url $TORCH_INDEX} torch

COPY pyproject.toml README.md LICENSE ./
COPY motet motet
RUN pip install --no-cache-dir -c constraints.txt '.[cpu]' && rm -r build motet motet.egg-info

ENV HF_HOME=/var/lib/motet/models \
    TRITON_CACHE_DIR=/var/lib/motet/kernels \
    XDG_CACHE_HOME=/var/lib/motet/kernels \
    MOTET_VOICES_DIR=/var/lib/motet/voices \
    MOTET_HOST=0.0.0.0 \
    MOTET_PORT=8000
# The server cannot see where its port is published. Without a key, it therefore refuses browsers
# that come under a foreign host name, unless this names another address.
ENV MOTET_PUBLISHED_ON=127.0.0.1:8000
# GKE mounts the NVIDIA driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# A new named volume takes its owner from the folder that it covers.
RUN install -d -o 10001 -g 10001 /var/lib/motet $HF_HOME $TRITON_CACHE_DIR $MOTET_VOICES_DIR
VOLUME ["/var/lib/motet/models", "/var/lib/motet/kernels", "/var/lib/motet/voices"]
WORKDIR /var/lib/motet
USER 10001:10001
EXPOSE 8000

# The first start downloads the weights and compiles the kernels.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30m \
    CMD python -c "import http.client as h; c = h.HTTPConnection('127.0.0.1', $MOTET_PORT); c.request('GET', '/ready'); exit(c.getresponse().status != 200)"
ENTRYPOINT ["motet"]
CMD ["serve"]
