#!/usr/bin/env bash
# Installs `shunter-events-python`: a Python that has the engines' event publishers and a real tokenizer.
set -euo pipefail
# shellcheck source=tests/e2e/cache.sh
source "$(dirname "$0")/../../tests/e2e/cache.sh"

install_events() {
    local dir=$1 requirements=$2
    python_env "$dir" "$requirements"
    "$dir/bin/pip" download --quiet --no-deps --only-binary :all: --dest "$dir/wheels" sglang==1.0.1 vllm==0.36.0
    unzip -p "$dir"/wheels/sglang-*.whl sglang/srt/disaggregation/kv_events.py >"$dir/sglang_events.py"
    unzip -p "$dir"/wheels/vllm-*.whl vllm/distributed/kv_events.py >"$dir/vllm_events.py"
    rm -r "$dir/wheels"
    "$dir/bin/hf" download --quiet --local-dir "$dir/model" HuggingFaceTB/SmolLM2-135M-Instruct \
        config.json tokenizer.json tokenizer_config.json
}

events=$(cached events install_events "$root/tests/cache_events/requirements.txt")
mkdir -p "$cache/bin"
printf '#!/usr/bin/env bash\nexec %q -B "$@"\n' "$events/bin/python" >"$cache/bin/shunter-events-python"
chmod +x "$cache/bin/shunter-events-python"
