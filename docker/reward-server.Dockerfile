# docker build -f docker/reward-server.Dockerfile -t rlhf-reward-server .
# Every verifier but reward_model, which needs torch: serve that one from the trainer's image.
# It listens on every interface, so it starts only with a token: docker run -e REWARD_SERVER_TOKEN ...
FROM python:3.11-slim-bookworm
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30s \
    CMD ["python", "-c", "from urllib.request import *; build_opener(ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["tini", "--"]
CMD ["reward-server", "--host", "0.0.0.0", "--verifiers", "math"]

# libseccomp is the sandbox's. tini reaps the processes that a killed worker leaves.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libseccomp2 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --no-create-home --home-dir /tmp --shell /usr/sbin/nologin reward

# The tested versions, so that a verdict is the same in the container as outside it.
COPY requirements/reward-server.txt requirements/pinned.txt /src/requirements/
RUN python -m venv /opt/venv \
    && pip install --constraint /src/requirements/pinned.txt --requirement /src/requirements/reward-server.txt "setuptools>=77"

# More packages, for programs and for your own verifiers: pip's arguments, with spaces between them.
ARG PACKAGES=""
RUN if [ -n "$PACKAGES" ]; then set -f && pip install $PACKAGES; fi

# The source comes last, so that an edit to it downloads and reinstalls nothing else.
COPY setup.py pyproject.toml MANIFEST.in README.md /src/
COPY requirements /src/requirements
COPY reward_server /src/reward_server
RUN mkdir /src/configs && pip install --no-index --no-deps --no-build-isolation /src
# Python reads the user's name from $USER, so it has one under `--user` with any id too.
ENV USER=reward HOME=/tmp
USER 65532:65532
