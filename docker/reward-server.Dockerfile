# docker build -f docker/reward-server.Dockerfile -t reward-server .
# Every verifier but reward_model, which needs torch: serve that one from the trainer's image.
FROM python:3.11-slim-bookworm AS build
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src
COPY setup.py pyproject.toml MANIFEST.in README.md ./
COPY requirements requirements
COPY configs configs
COPY reward_server reward_server
RUN pip install -r requirements/reward-server.txt && pip install --no-deps .

FROM python:3.11-slim-bookworm
# libseccomp is the sandbox's. tini reaps the processes that a killed worker leaves.
RUN apt-get update && apt-get install -y --no-install-recommends libseccomp2 tini && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
USER 65532:65532
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30s CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["tini", "--"]
CMD ["reward-server", "--host", "0.0.0.0", "--verifiers", "math"]
