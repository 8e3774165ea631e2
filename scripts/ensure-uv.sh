# shellcheck shell=bash
# Sourced from the project's root. Sets UV, first installing uv under .tools/ if there is none.

export UV=${UV:-$(command -v uv || echo "$PWD/.tools/bin/uv")}
if [[ ! -x $UV ]]; then
    echo "Installing uv in $PWD/.tools" >&2
    bootstrap_python=$(command -v python3 || command -v python) || {
        echo "ERROR: There is no Python. Install Python 3.10 or later, or uv." >&2
        exit 1
    }
    pip_install=(-m pip install --quiet --disable-pip-version-check 'uv>=0.9')
    # Debian's Python may have only one of pip and venv.
    if "$bootstrap_python" -m venv .tools &>/dev/null; then
        .tools/bin/python "${pip_install[@]}"
    elif "$bootstrap_python" -m pip --version &>/dev/null; then
        rm -rf .tools
        "$bootstrap_python" "${pip_install[@]}" --target .tools
    else
        echo "ERROR: $bootstrap_python has neither venv nor pip. Install one of them, or uv." >&2
        exit 1
    fi
fi
