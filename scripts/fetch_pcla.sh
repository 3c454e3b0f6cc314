#!/usr/bin/env bash
# Fetches PCLA with the weights of Roach and CaRL, and gives it a Python environment of its own.
# Usage: fetch_pcla.sh FOLDER PYTHON [POLICYFUZZ'S PYTHON]. A second run finishes what the first left.
set -euo pipefail
folder=$1 python=$2 main_python=${3:-$2}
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

# Both clients talk to one server, which takes only its own version.
if ! client=$("$main_python" -c 'from importlib.metadata import version; print(version("carla"))' 2>/dev/null); then
  echo "$main_python has no carla package, whose version the agents need; install the carla extra." >&2
  exit 2
fi
# The downloads keep a cache there, and a container's user may have no home.
if [ ! -w "${HOME:-}" ]; then
  HOME=$(mktemp -d) && export HOME
fi

[ -f "$folder/PCLA.py" ] || git clone --depth=1 -- "$repository" "$folder"
cd -- "$folder"
"$python" -m venv --clear .venv
# The headless OpenCV needs no display libraries, which servers and containers lack.
sed -E -e 's/^opencv-python==/opencv-python-headless==/' -e '/^carla([^[:alnum:]_-]|$)/d' \
  pcla_agents/carl/requirements.txt >.venv/wanted.txt
PIP_CONSTRAINT='' .venv/bin/python -m pip install --requirement .venv/wanted.txt "carla==$client" huggingface_hub
.venv/bin/python pcla_functions/download_weights.py --agents carl
.venv/bin/python pcla_functions/download_assets.py
# That script ends with 0 when it fails. It has then written no raster, or has left its archive.
if [ -e pcla_assets.zip ] || [ -z "$(find pcla_agents -name '*.h5' -size +0 -newer .venv/wanted.txt)" ]; then
  echo "PCLA's rasters of the towns were not fetched; see its messages above, and run this again." >&2
  exit 3
fi
echo "Name this checkout with --pcla or POLICYFUZZ_PCLA: $PWD"
