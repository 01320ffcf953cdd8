#!/usr/bin/env bash
# Builds a vLLM 0.35.0 that serves on an x86-64 CPU, in the environment named by $1. For tests only.
# The published wheel is a CUDA build; it serves on a CPU once ten of its C++ files are compiled and three
# Python lines are changed. vLLM does not support this arrangement, so it must be redone for each version.
set -euo pipefail
VERSION=0.35.0
"${PYTHON:-python3}" -m venv --clear "$1"
cd "$1"
. bin/activate

# A server imports few of the modules, so none is compiled ahead. vLLM's CUDA requirements are left out on purpose.
install() { pip install --quiet --no-compile --no-warn-conflicts "$@"; }

install torch==2.13.0
install --no-deps "vllm==$VERSION" xgrammar==0.2.9
SITE=$(python -c 'import site; print(site.getsitepackages()[0])')
TORCH=$SITE/torch
# Models with a vision tower import torchvision. Its published operators need a CUDA torch, and text needs none of them.
install --no-deps torchvision==0.28.0
: >"$SITE/torchvision/_meta_registrations.py"
sed -n 's/^Requires-Dist: //p' "$SITE/vllm-$VERSION.dist-info/METADATA" | grep -viE \
  'extra ==|^(torch|xgrammar|pynv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instant|quack|tokenspeed|humming)' >needs.txt
install -r needs.txt torch==2.13.0 'setuptools>=78.1.1,<81' setuptools-scm setuptools-rust wheel
# A CUDA build of torch brings Triton. vLLM would use it in place of its C++ kernels, and find no GPU driver.
pip uninstall --quiet --yes triton
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$VERSION \
  pip download --quiet --no-deps --no-binary vllm --no-build-isolation "vllm==$VERSION"
tar xf "vllm-$VERSION.tar.gz" "vllm-$VERSION/csrc"
cd "vllm-$VERSION/csrc/cpu"

# Head sizes 32, 64 and 128 only, which keeps the compile near a minute.
sed -i -E 's/^(HEAD_DIMS_32 =).*/\1 [32, 64, 128]/; s/^(HEAD_DIMS_16 =|ISA_FOR_FP8 =).*/\1 []/' generate_cpu_attn_dispatch.py
python generate_cpu_attn_dispatch.py
printf '#include "%s.cpp"\n' cpu_attn utils block_table input_batch sampling_kernels cpu_isa activation layernorm \
  pos_encoding >all.cpp
g++ -c all.cpp torch_bindings.cpp -std=c++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c -mfma -DVLLM_CPU_EXTENSION \
  -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2 -I.. -I"$TORCH/include" -I"$TORCH/include/torch/csrc/api/include" \
  -I"$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')"
link() {
  g++ -shared -fopenmp ./*.o -o "$SITE/vllm/_C.abi3.so" -L"$TORCH/lib" -Wl,-rpath,"$TORCH/lib" -ltorch -ltorch_cpu -lc10
}
link
# The kernels that were left out abort if called.
ldd -r "$SITE/vllm/_C.abi3.so" 2>&1 | awk '/undefined symbol: _Z/ {print "void " $3 "(){__builtin_abort();}"}' |
  sort -u >stubs.c
gcc -fPIC -c stubs.c
link
# vLLM picks the library's name by the CPU's instructions.
for name in _C_AVX2 _C_AVX512; do ln -sf _C.abi3.so "$SITE/vllm/$name.abi3.so"; done
sed -i 's/CpuArchEnum.X86 and not HAS_TRITON:/CpuArchEnum.X86 and False:/; s/\(return not HAS_TRITON\) and .*X86/\1/' \
  "$SITE/vllm/platforms/cpu.py"
sed -i 's/^_supports_onednn = .*/_supports_onednn = False/' "$SITE/vllm/_cpu_ops.py"
