# From the repository's root: docker build -f build/Dockerfile --target cpu|gpu|load .

ARG PYTHON_IMAGE=python:3.11.14-slim-bookworm
FROM $PYTHON_IMAGE AS python
FROM nvcr.io/nvidia/tritonserver:26.10-py3 AS nvidia

FROM python AS load
RUN --mount=target=/source sh /source/build/install.sh load /opt/remask
COPY load_tests /app/load_tests
ENV PATH=/opt/remask/bin:$PATH PYTHONPATH=/app HOME=/tmp
USER 10001:10001
ENTRYPOINT ["locust", "-f", "/app/load_tests/locustfile.py"]

FROM nvidia AS gpu
# NVIDIA's image puts DALI's packages there, with a NumPy that would hide ours.
ENV PYTHONPATH=
# The compiler of the GPU kernels builds a small C module at the first start.
RUN apt-get update && apt-get install -y --no-install-recommends gcc python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source sh /source/build/install.sh gpu /opt/remask
RUN useradd --uid 10001 --user-group --home-dir /data --create-home remask
ENV PATH=/opt/remask/bin:$PATH HOME=/data
USER 10001:10001
# NVIDIA's script turns on CUDA's forward compatibility, where the driver needs that.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "remask"]
CMD ["serve", "--host=0.0.0.0"]

FROM python AS cpu
# The kernels are compiled at the first start, for the processor that the container then has.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source sh /source/build/install.sh cpu /opt/remask
RUN useradd --uid 10001 --user-group --home-dir /data --create-home remask
ENV PATH=/opt/remask/bin:$PATH HOME=/data
USER 10001:10001
ENTRYPOINT ["remask"]
CMD ["serve", "--host=0.0.0.0"]
