# From the repository's root: docker build -f images/operator/Dockerfile -t IMAGE .
ARG BASE=docker.io/library/python:3.11-slim

FROM $BASE AS build
# For a build without a network: point pip at a mounted folder of wheels.
ARG PIP_NO_INDEX=0
ARG PIP_FIND_LINKS
COPY requirements/operator.txt /source/
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir --no-deps -r /source/operator.txt
COPY pyproject.toml /source/
COPY runtime /source/runtime
COPY operator /source/operator
COPY plugin /source/plugin
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps /source && /opt/venv/bin/pip uninstall -y setuptools pip

FROM $BASE
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 USER=elasticjob
USER 65532:65532
ENTRYPOINT ["elasticjob-operator"]
CMD []
