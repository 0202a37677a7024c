#!/bin/sh
# Installs the programs that the gateway is compared with and tried against, each in a virtualenv
# of its own: their pins clash with SGLang's. nginx and wrk come from the system's packages.
# With names as arguments, it installs only those.
set -eu
cd "$(dirname "$0")/../.."

wanted=" $* "

install() {
    case $wanted in "  " | *" $1 "*) ;; *) return ;; esac
    folder=.venv-peers/$1
    shift
    .venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python "$folder"
    .venv/bin/uv pip install --quiet --python "$folder/bin/python" "$@"
    echo "installed $folder"
}

install sglang-router sglang-router==0.3.2
install litellm 'litellm[proxy]==1.108.22' httptools # uvicorn's faster parser
# With the torch that .venv has, so that uv links its files and downloads none.
install guidellm guidellm==0.8.1 "$(grep '^torch==' requirements.lock)"

[ $# -eq 0 ] || exit 0
for program in nginx wrk; do
    PATH=$PATH:/usr/sbin command -v $program >/dev/null ||
        echo "the benchmark also needs $program: apt-get install nginx-light wrk" >&2
done
