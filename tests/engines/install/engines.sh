# shellcheck shell=bash
# Sourced by the entry points: installs vLLM and SGLang from their makers' wheels, to run on a CPU.
# Servers, schedulers, caches and transfers are theirs. Only the kernels beside this file are ours.

# shellcheck source=tests/e2e/cache.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../e2e/cache.sh"

# Each release has its list of packages in this folder.
export SGLANG_RELEASE=${SGLANG_RELEASE:-1.0.1}

# install_engine DIR TORCH RELEASE REQUIREMENTS MODULE...
install_engine() {
    local dir=$1 torch=$2 release=$3 requirements=$4
    local packages=$dir/lib/python3.11/site-packages
    "$torch/bin/python" -m venv --system-site-packages --without-pip "$dir"
    "$torch/bin/uv" pip install --quiet --system-certs --python "$dir/bin/python" --no-deps --requirement "$requirements"
    # The wheel is unpacked by hand, to leave out its GPU kernels.
    "$torch/bin/python" -m pip download --quiet --no-deps --only-binary :all: --dest "$dir/wheel" "$release"
    unzip -q "$dir"/wheel/*.whl -x '*.so' '*.cu' '*.cuh' -d "$packages" 2> >(grep -v 'not matched' >&2)
    rm -r "$dir/wheel"
    cp "${@:5}" "$packages"
}

install_vllm() {
    install_engine "$@"
    cd "$1/lib/python3.11/site-packages" || return
    echo 'import preload_nixl' >preload_nixl.pth
    echo 'from vllm_kernels import *' >>vllm/_cpu_ops.py
    # The runner that needs no Triton is kept for Arm, and works on x86 too.
    sed -i -e 's/if cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON:/if False:/' \
        -e 's/return not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86/return True/' vllm/platforms/cpu.py
    sed -i '/torch.ops._C.init_cpu_memory_env/d' vllm/v1/worker/cpu_worker.py
    sed -i 's/self.device_id = torch.accelerator.current_device_index()/self.device_id = 0/' \
        vllm/distributed/kv_transfer/kv_connector/v1/mooncake/mooncake_connector.py
}

install_sglang() {
    install_engine "$@"
    # Its cache events need a hash that it compiles at first use, with g++ and OpenSSL's headers.
    PATH=$1/bin:$PATH TORCH_EXTENSIONS_DIR=$1/extensions "$1/bin/python" -c \
        'from sglang.srt.mem_cache.cpp_utils import native_hash; native_hash._load_native_hash_module()'
}

download_model() {
    "$venv/bin/hf" download --quiet --local-dir "$1" "$2" \
        config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json
}

# Sets `venv`, which has pytest, and exports where the engines and their model are.
install_engines() {
    local files=$root/tests/engines/install torch
    venv=$(cached venv python_env "$root/tests/e2e/requirements.txt")
    # PyPI's torch brings CUDA with it. Mooncake links against RDMA's libraries even for TCP.
    torch=$(cached torch conda_env python=3.11 pip uv=0.12.21 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*' \
        rdma-core=65.0 libnuma=2.0.18)
    VENV_VLLM=$(cached vllm install_vllm "$torch" vllm==0.36.0 "$files"/{vllm-0.36.0.txt,vllm_kernels.py,preload_nixl.py})
    VENV_SGLANG=$(cached sglang install_sglang "$torch" "sglang==$SGLANG_RELEASE" \
        "$files"/{"sglang-$SGLANG_RELEASE.txt",sgl_kernel.py})
    MODEL_DIR=$(cached checkpoint download_model HuggingFaceTB/SmolLM2-135M-Instruct)
    export VENV_VLLM VENV_SGLANG MODEL_DIR
}

# Replaces the shell with a command that has no network but its own loopback, since the engines bind wildcard
# addresses. It also has its own process ids, so that no engine outlives it.
exec_isolated() {
    # shellcheck disable=SC2016
    exec unshare --map-root-user --net --pid --kill-child --mount-proc \
        bash -c 'ip link set lo up; "$@"; exit' - "$@"
}
