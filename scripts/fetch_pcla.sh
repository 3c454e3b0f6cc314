#!/usr/bin/env bash
# Fetches PCLA with the weights of Roach and CaRL, and gives it a Python environment of its own.
# Usage: fetch_pcla.sh FOLDER PYTHON. A second run finishes what the first left.
set -euo pipefail
folder=$1 python=$2
repository=${PCLA_REPOSITORY:-https://github.com/MasoudJTehrani/PCLA}

cat <<'TEXT'
This downloads other people's code and weights, which are no part of policyfuzz.
  PCLA            Apache-2.0: https://github.com/MasoudJTehrani/PCLA
  Roach and CaRL  Civil-A: https://github.com/autonomousvision/CaRL
Civil-A bars use in weapons and by bodies authorised to use force, and binds derived work.
Loading the weights can run code that they contain.
TEXT
read -r -p "Type yes to accept these licences: " answer || true
if [ "$answer" != yes ]; then
  echo "Nothing was fetched." >&2
  exit 2
fi
if ! "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 10))'; then
  echo "The agents need Python 3.10; name it with PCLA_PYTHON." >&2
  exit 2
fi

[ -f "$folder/PCLA.py" ] || git clone --depth=1 -- "$repository" "$folder"
cd -- "$folder"
"$python" -m venv --clear .venv
# The headless OpenCV needs no display libraries, which servers and containers lack.
sed 's/^opencv-python==/opencv-python-headless==/' pcla_agents/carl/requirements.txt >.venv/wanted.txt
PIP_CONSTRAINT='' .venv/bin/python -m pip install --requirement .venv/wanted.txt huggingface_hub
.venv/bin/python pcla_functions/download_weights.py --agents carl
.venv/bin/python pcla_functions/download_assets.py
echo "Name this checkout with --pcla or POLICYFUZZ_PCLA: $PWD"
