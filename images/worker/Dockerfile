# From the repository's root: docker build -f images/worker/Dockerfile -t IMAGE .
# An ordinary training image: it holds nothing of ElasticJob's but the example scripts.
ARG BASE=docker.io/library/python:3.11-slim
FROM $BASE
# For a build without a network: point pip at a mounted folder of wheels.
ARG PIP_NO_INDEX=0
ARG PIP_FIND_LINKS
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
COPY requirements/worker.txt requirements/torch.txt /tmp/
RUN python3 -m venv /opt/venv \
 && pip install --no-cache-dir --no-deps -r /tmp/worker.txt \
 && pip install --no-cache-dir --no-deps -r /tmp/torch.txt --index-url https://download.pytorch.org/whl/cpu \
 && cd /opt/venv/lib/python3*/site-packages && rm -rf torch/include torch/test \
 && useradd --uid 1000 --create-home trainer
COPY examples /examples
USER 1000:1000
