#!/usr/bin/env bash
# Installs llmb-run, without root.
#
#   ./install.sh                    install, then ask questions
#   ./install.sh express [OPTION]   install, then set up without questions
#   ./install.sh --demo             install, then fine-tune a small model on this machine
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
bin=$root/.venv/bin

case ${1-} in
-h | --help) exec sed -n '2,/^set /s/^# \{0,1\}//p' "$0" ;;
--demo) extras=(--extra train) ;;
*) extras=() ;; # llmb-install adds what the chosen workloads need
esac

pushd "$root" >/dev/null
source scripts/ensure-uv.sh
"$UV" sync --inexact --no-default-groups ${extras[@]+"${extras[@]}"}
"$bin/python" -m compileall -q src # uv compiles only the dependencies
popd >/dev/null

links=${XDG_BIN_HOME:-$HOME/.local/bin}
for program in llmb-run llmb-install; do
    if [[ -e $links/$program && ! $links/$program -ef $bin/$program ]]; then
        echo "Left $links/$program alone: it belongs to another install. This one is $bin/$program." >&2
    elif ! { mkdir -p "$links" && ln -sf "$bin/$program" "$links/$program"; }; then
        echo "Could not link $program into $links. It is $bin/$program." >&2
    fi
done
[[ $(command -v llmb-run) -ef $bin/llmb-run ]] || echo "To use it, run: export PATH=\"$bin:\$PATH\"" >&2

[[ ${1-} == --demo ]] || exec "$bin/llmb-install" "$@"

demo=$root/demo
"$bin/llmb-install" express --dir "$demo" --scheduler local >/dev/null
"$bin/llmb-install" express --dir "$demo" --workloads finetune_granite_135m >/dev/null
cd "$demo"
gpus=$(sed -n 's/^gpus_per_node: *\([0-9]*\).*/\1/p' cluster_config.yaml)
"$bin/llmb-run" submit -w finetune_granite -s 135m --dtype fp32 --scale "$((${gpus:-2} > 1 ? 2 : 1))" \
    --set max_steps=8 --wait
echo "Next: cd $(printf %q "$demo"), then llmb-run report, llmb-run doctor or llmb-run accept"
