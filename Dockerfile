# docker build --target slim  --tag lorakeet:0.1.0 .        the operator and the router
# docker build --target agent --tag lorakeet-agent:0.1.0 .  the agent, with torch
ARG PYTHON_IMAGE=python:3.12-slim

FROM ${PYTHON_IMAGE} AS base
# Pods have a read-only root and an emptyDir at /tmp.
ENV HOME=/tmp PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
# torch looks up the user's name, and a cluster may choose any user id.
ENV USER=lorakeet
ENTRYPOINT ["lorakeet"]

FROM base AS wheel
COPY . /src
RUN python -m pip wheel --no-deps --wheel-dir /wheels /src

# The libraries have layers of their own, so a node pulls a few megabytes when only Lorakeet changes.
FROM base AS requirements
COPY pyproject.toml /
RUN python -c "import tomllib; \
project = tomllib.load(open('/pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], sep='\n', file=open('/slim.txt', 'w')); \
print(*project['optional-dependencies']['engine'], sep='\n', file=open('/engine.txt', 'w'))"

FROM base AS slim
COPY --from=requirements /slim.txt /src/
RUN python -m pip install --requirement /src/slim.txt
COPY --from=wheel /wheels /wheels
RUN python -m pip install --no-index /wheels/lorakeet-*.whl
USER 65532:65532

FROM base AS compilers
# The CPU kernels are compiled for the node's own CPU, and Triton compiles its launchers.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists

FROM compilers AS agent
# By default torch comes with CUDA. PyTorch's CPU index gives an image a fraction of the size.
ARG TORCH_INDEX=
# GKE mounts the node's driver here, and leaves it to the image to look. Elsewhere, the NVIDIA
# container toolkit mounts the parts of the driver that the image names.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY constraints.txt /src/constraints.txt
# torch's test programs and C++ headers take up to 145 MB, and the engine uses neither.
RUN python -m pip install --constraint /src/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch && \
    cd "$(python -c 'import site; print(site.getsitepackages()[0])')" && rm -rf torch/test torch/include
COPY --from=requirements /slim.txt /engine.txt /src/
RUN python -m pip install --requirement /src/slim.txt --requirement /src/engine.txt
COPY --from=wheel /wheels /wheels
RUN python -m pip install --no-index "$(echo /wheels/lorakeet-*.whl)[engine]"
# The examples are there for a trial. The chart's adapter volume is mounted over them.
COPY examples/lorakeet_examples /adapters/default
RUN chmod -R a+rX /adapters
USER 65532:65532
