# vLLM's image has the CUDA compiler that DeepSpeed needs, and the NCCL that the servers use.
FROM vllm/vllm-openai:v0.35.0

RUN apt-get update \
    && apt-get install --yes --no-install-recommends libseccomp2 \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/rlhf
RUN python3 -m pip install --no-cache-dir "/opt/rlhf[vllm]"

WORKDIR /work
ENTRYPOINT []
CMD ["rlhf", "--help"]
