#!/bin/sh
# Installs the CPU build of torch, at the version in constraints.txt. Run it in the project's folder,
# with the command that installs a package: sh scripts/install_torch.sh python -m pip install
#
# PyPI's torch for Linux brings several GB of CUDA, so this fails rather than install that one.
set -eu
torch=$(grep -o '^torch==[0-9.]*' constraints.txt)
index=${TORCH_INDEX_URL:-https://download.pytorch.org/whl/cpu}

if [ "$(uname)" != Linux ]; then
    exec "$@" "$torch"
fi

# Look first where pip is already looking, which may be a mirror that has this build.
"$@" "$torch+cpu" 2>/dev/null && exit

# PyTorch's index has only some versions of what torch needs, and may lack those that we pin. So it
# gives torch alone, and the second command adds the rest from the usual index.
if ! "$@" --no-deps --index-url "$index" "$torch+cpu"; then
    echo "Could not install the CPU build of torch from $index." >&2
    echo "Check the network, or set TORCH_INDEX_URL to a mirror of that index." >&2
    exit 1
fi
"$@" "$torch+cpu"
