#!/usr/bin/env bash
# Installs the Skerry beside this script into ../venv. Its first argument is cpu, or auto for a
# GPU. With a second, it adds the requirements of the recipe's script.
set -euo pipefail
cd "$(dirname "$0")"
backend=$1

# An index that fails once must not cost the machine.
retry() {
  for seconds in 2 10 60; do
    "$@" && return
    sleep "$seconds"
  done
  "$@"
}

# Without the fabric manager, CUDA fails on an NVSwitch machine with error 802. A container has no
# systemd, and its host runs the manager. A machine of the user's own is left as it is.
if [ -z "${SKERRY_OWN_MACHINE:-}" ] && [ -d /run/systemd/system ] &&
  compgen -G '/proc/driver/nvidia-nvswitch/devices/*' >/dev/null &&
  ! sudo systemctl start nvidia-fabricmanager; then
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader | sed -n 1p)
  retry sudo apt-get update -qq
  sudo apt-get install -qq -y "nvidia-fabricmanager-${driver%%.*}=$driver-*" ||
    sudo apt-get install -qq -y "nvidia-fabricmanager=$driver-*"
  sudo systemctl start nvidia-fabricmanager
fi

# uv goes by the driver alone, and the builds after CUDA 12.6 have no kernels for a V100.
if [ "$backend" = auto ] && command -v nvidia-smi >/dev/null; then
  oldest=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | sort -n | sed -n 1p) || true
  case $oldest in [56].* | 7.[02]) backend=cu126 ;; esac
fi

# SkyPilot and uv's own installer put it in ~/.local/bin.
export PATH="$PATH:$HOME/.local/bin:$PWD/../uv/bin"
if ! command -v uv >/dev/null; then
  if ! python3 -m pip --version >/dev/null 2>&1; then
    echo "error: Skerry is installed by uv or pip, and this machine has neither." >&2
    exit 2
  fi
  retry python3 -m pip install -q --target ../uv uv
fi
retry uv venv --allow-existing --python "$(cat python.txt)" ../venv
# torch goes first, in the build that fits the driver. Other packages would pull the default one.
retry uv pip install --python ../venv --torch-backend "$backend" -r torch.txt
retry uv pip install --python ../venv --torch-backend "$backend" -c torch.txt -r requirements.txt
if [ -n "${2:-}" ]; then
  retry uv pip install --python ../venv --torch-backend "$backend" -c torch.txt -r script.txt
fi
