# vLLM's image has the CUDA compiler that DeepSpeed needs, and the NCCL that the servers use.
ARG VLLM_VERSION=0.35.0
FROM vllm/vllm-openai:v$VLLM_VERSION
ARG VLLM_VERSION

RUN apt-get update \
    && apt-get install --yes --no-install-recommends libseccomp2 \
    && rm -rf /var/lib/apt/lists/*

# The image holds a newer NCCL than torch asks for, through UV_OVERRIDE. pip would downgrade it, and NCCL refuses a
# peer of another version. Naming vllm keeps its own requirements in force. flash-linear-attention is for Qwen3.5.
COPY requirements/trainer.txt requirements/reward-server.txt /opt/rlhf/requirements/
RUN uv pip install --system --no-cache "vllm==$VLLM_VERSION" "flash-linear-attention>=0.6.2,<0.7" \
    --requirement /opt/rlhf/requirements/trainer.txt --requirement /opt/rlhf/requirements/reward-server.txt

# The source comes last, so that an edit to it reinstalls nothing else.
COPY . /opt/rlhf
RUN uv pip install --system --no-cache --no-deps /opt/rlhf

WORKDIR /work
ENTRYPOINT []
CMD ["rlhf", "--help"]
