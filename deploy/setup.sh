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

# Without the fabric manager, CUDA fails on an NVSwitch machine with error 802.
if compgen -G '/proc/driver/nvidia-nvswitch/devices/*' >/dev/null &&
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

# SkyPilot puts uv there.
export PATH="$PATH:$HOME/.local/bin"
command -v uv >/dev/null || retry python3 -m pip install -q --user uv
retry uv venv --allow-existing --python "$(cat python.txt)" ../venv
# torch goes first, in the build that fits the driver. Other packages would pull the default one.
retry uv pip install --python ../venv --torch-backend "$backend" -r torch.txt
retry uv pip install --python ../venv --torch-backend "$backend" -c torch.txt -r requirements.txt
if [ -n "${2:-}" ]; then
  retry uv pip install --python ../venv --torch-backend "$backend" -c torch.txt -r script.txt
fi
