# From the repository's root: docker build --file ops/deploy/Dockerfile --tag rollq .
FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/constraints.txt PYTHONUNBUFFERED=1
COPY constraints.txt /opt/constraints.txt
RUN useradd --uid 10001 --create-home rollq && install --directory --owner rollq /data
WORKDIR /data

FROM base AS mlflow
RUN pip install 'mlflow[auth]' psycopg2-binary
USER 10001

# torch brings its own CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM base AS worker
# Triton compiles its launchers while it runs. Bubblewrap is the sandbox for a model's code, and
# works only in a container that has the options of compose.sandbox.yaml.
RUN apt-get update && apt-get install --yes --no-install-recommends bubblewrap gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=hub,s3,vllm
COPY . /opt/rollq
RUN pip install "/opt/rollq[${EXTRAS}]"
USER 10001
ENV ROLLQ_HOME=/data HF_HOME=/data/huggingface
ENTRYPOINT ["rollq"]
CMD ["worker", "start"]
