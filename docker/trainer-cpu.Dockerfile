# The trainer for a machine without a GPU. It has no vLLM, so it generates with the local engine.
FROM python:3.11-slim-bookworm
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /work
CMD ["rlhf", "--help"]

RUN apt-get update \
    && apt-get install --yes --no-install-recommends libseccomp2 \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch brings gigabytes of CUDA libraries on x86-64. An index of CPU builds saves them.
ARG TORCH_INDEX_URL=""
COPY requirements/trainer.txt requirements/reward-server.txt requirements/pinned.txt /opt/rlhf/requirements/
RUN python -m venv /opt/venv \
    && cd /opt/rlhf/requirements \
    && pip install --constraint pinned.txt ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} torch "setuptools>=77" \
    && pip install --constraint pinned.txt --requirement trainer.txt --requirement reward-server.txt

# The source comes last, so that an edit to it downloads and reinstalls nothing else.
COPY . /opt/rlhf
RUN pip install --no-index --no-deps --no-build-isolation /opt/rlhf
