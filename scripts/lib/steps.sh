# shellcheck shell=bash
# The steps that the scripts are made of. Each returns at once when its work is already done.
# shellcheck source=scripts/lib/env.sh
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

say() { printf '== %s\n' "$*" >&2; }
fail() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

# One job a core, and 3 GB a job: that is what a file with LibTorch's headers can take.
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(awk -v cores="$(env -u OMP_NUM_THREADS nproc)" \
  '/^MemTotal/ { fit = int($2 / 3e6); print fit < 1 ? 1 : fit < cores ? fit : cores }' /proc/meminfo)}

# locked FOLDER COMMAND...: scripts that run side by side take turns in a folder.
locked() {
  mkdir -p "$1"
  (
    flock 9
    "${@:2}" 9<&-
  ) 9<"$1"
}

# once STAMP INPUTS COMMAND...: runs the command, unless it last succeeded with the same inputs.
once() {
  if [ -f "$1" ] && [ "$(<"$1")" = "$2" ]; then return; fi
  rm -f "$1"
  "${@:3}"
  printf '%s\n' "$2" >"$1"
}

# or_advise COMMAND...: if the command fails, ends the script and shows it.
or_advise() {
  "$@" || fail "this failed; run it again once the cause above is mended:"$'\n'"  $(printf '%q ' "$@")"
}

# Installs those of these Debian packages that are missing, or prints the command that would.
install_packages() {
  local package missing=() as_root=()
  if ! type -P apt-get dpkg-query >/dev/null; then
    say "There is no apt-get here. Going on, in case this system has its own packages for: $*"
    return
  fi
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status} ' "$package" 2>/dev/null) = installed* ]] ||
      missing+=("$package")
  done
  if [ ${#missing[@]} = 0 ]; then return; fi
  [ "$(id -u)" = 0 ] || as_root=(sudo -n)
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
  if "${as_root[@]}" true 2>/dev/null; then
    say "Installing ${missing[*]}"
    # One unreachable source fails the update, though the packages may come from another.
    "${apt[@]}" update || true
    if "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null; then return; fi
  fi
  fail "could not install system packages. Run this, then try again:
  ${as_root[0]:+sudo }apt-get update && ${as_root[0]:+sudo }apt-get install ${missing[*]}"
}

fail_on_route() { fail "SPIKEGUARD_ROUTE is '$SPIKEGUARD_ROUTE', but must be conda or system"; }

require_conda() {
  [ -n "$conda_tool" ] || fail "found no micromamba, mamba or conda. To do without, set SPIKEGUARD_ROUTE=system."
}

create_conda_environment() {
  require_conda
  local verb=update
  if [ ! -f "$prefix/conda-meta/history" ]; then
    verb=create
    rm -rf "$prefix"
  fi
  say "Installing environment.yml into $prefix (about 5 GB)"
  or_advise env CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true CONDA_CHANNELS=conda-forge \
    "$conda_tool" env "$verb" --quiet --prefix "$prefix" --file "$root/environment.yml"
}

# create_venv FOLDER PIP_ARGUMENT...
create_venv() {
  say "Installing Python packages into $1"
  [ -x "$1/bin/pip" ] || or_advise "$(type -P python3)" -m venv --clear "$1"
  or_advise "$1/bin/python" -m pip install --quiet "${@:2}"
}

create_system_environment() {
  local packages
  mapfile -t packages < <(grep -v '^#' "$root/scripts/lib/debian-packages.txt")
  install_packages "${packages[@]}"
  create_venv "$prefix" --requirement "$root/scripts/lib/requirements.txt"
}

# The compiler, the libraries, Python and the linters.
install_environment() {
  local lists
  case $SPIKEGUARD_ROUTE in
    conda) lists=("$root/environment.yml") ;;
    system) lists=("$root"/scripts/lib/{debian-packages,requirements}.txt) ;;
    *) fail_on_route ;;
  esac
  locked "$root/.env" once "$prefix/.installed" "$(cat "${lists[@]}")" \
    "create_${SPIKEGUARD_ROUTE}_environment"
  hash -r
}

# What only the tests need. TensorBoard cannot share an environment with conda's LibTorch.
install_test_tools() {
  local venv=$root/.env/tensorboard wanted=("tensorboard==2.22.*")
  locked "$root/.env" once "$venv/.installed" "${wanted[*]}" create_venv "$venv" "${wanted[@]}"
  type -P chromedriver >/dev/null || install_packages chromium chromium-driver
  PATH=$PATH:/usr/sbin type -P ip >/dev/null || install_packages iproute2
}

create_stacks_environment() {
  local venv=$root/.env/stacks site='import site; print(site.getsitepackages()[0])'
  or_advise "$prefix/bin/python" -m venv --clear "$venv"
  # It takes PyTorch and Transformers from the main environment, which may be a venv itself.
  "$prefix/bin/python" -c "$site" >"$("$venv/bin/python" -c "$site")/main.pth"
  create_venv "$venv" --no-compile --requirement "$root/scripts/lib/stacks.txt"
  DS_ACCELERATOR=cpu DS_BUILD_OPS=0 create_venv "$venv" --no-compile --no-deps --no-build-isolation "$1"
}

install_stacks() {
  local deepspeed="deepspeed==0.20.*"
  locked "$root/.env" once "$root/.env/stacks/.installed" \
    "$prefix $deepspeed $(cat "$root/scripts/lib/stacks.txt")" create_stacks_environment "$deepspeed"
}

# Its own list of requirements asks for CUDA's libraries, and for an older datasets than TRL does.
install_torchtitan() {
  create_venv "$root/.env/stacks" grain==0.2.18 renderers==0.1.12 tensorboard
  create_venv "$root/.env/stacks" --no-deps torchtitan==0.4.0 spmd_types==0.3.1 \
    torch_remat==0.2.2 attn-gym==0.0.17
}

# The manual has an environment of its own, so that building it needs no compiler and no PyTorch.
docs_tools=$root/.env/docs-$SPIKEGUARD_ROUTE

# create_docs_environment CONDA_PACKAGE...
create_docs_environment() {
  case $SPIKEGUARD_ROUTE in
    conda)
      require_conda
      say "Installing $* into $docs_tools"
      rm -rf "$docs_tools"
      or_advise "$conda_tool" create --yes --quiet --prefix "$docs_tools" \
        --override-channels --channel conda-forge "$@" >&2
      ;;
    system) install_packages doxygen python3-venv ;;
    *) fail_on_route ;;
  esac
  PIP_ROOT_USER_ACTION=ignore create_venv "$docs_tools" --requirement "$root/scripts/lib/docs.txt"
}

install_docs_tools() {
  local wanted=(python=3.13 pip doxygen=1)
  locked "$root/.env" once "$docs_tools/.installed" \
    "${wanted[*]} $(cat "$root/scripts/lib/docs.txt")" create_docs_environment "${wanted[@]}"
}

install_lint_tools() {
  if [ "$SPIKEGUARD_ROUTE" = conda ]; then return; fi
  # Another version of clang-format would lay the code out differently.
  PATH=/usr/lib/llvm-22/bin:$PATH
  install_packages clang-format-22 clang-tidy-22 shellcheck
}

run_cmake() {
  local folder=$1 first_time=()
  # A target compiles as one unit, so that heavy headers are read once. A later -D can undo it.
  [ -f "$folder/build.ninja" ] ||
    first_time=(--fresh -G Ninja -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0)
  say "Configuring $folder"
  cmake -S "$root" -B "$folder" --log-level=WARNING "${first_time[@]}" "${@:2}" >/dev/null
}

# configure FOLDER CMAKE_ARGUMENT...
configure() {
  locked "$1" once "$1/.configured" "$*" run_cmake "$@"
}

# The arguments for every part of the project but CUDA, which is built if nvcc is there.
all_parts=(-DSPIKEGUARD_MPI=ON -DSPIKEGUARD_TORCH=ON -DSPIKEGUARD_PYTHON=ON
  -DSPIKEGUARD_BENCHMARKS=ON)
# In CI, an nvcc that does not work must not leave the kernels out in silence.
if [ -n "${CI:-}" ] && type -P nvcc >/dev/null; then all_parts+=(-DSPIKEGUARD_CUDA=ON); fi

# compile FOLDER [TARGET...]
compile() {
  locked "$1" ninja -C "$1" -j "$jobs" "${@:2}" |
    sed -u '/^ninja: \(Entering\|no work\)/d; /Re-checking globbed directories/d'
}

set_up() {
  install_environment
  configure "$build" "${all_parts[@]}"
  compile "$build" "$@"
}

# Settings for an mpirun that stays on this host.
use_one_host() {
  set -a
  # shellcheck source=/dev/null
  source "$root/scripts/lib/one_host.env"
  set +a
}

# run_each VERB NAME...: calls each function VERB_NAME, and fails at the end if one did.
run_each() {
  local name started status failed=()
  for name in "${@:2}"; do
    declare -F "$1_$name" >/dev/null ||
      fail "'$name' is not one of: $(compgen -A function "$1_" | sed "s/^$1_//" | xargs)"
  done
  install_environment
  for name in "${@:2}"; do
    say "$1 $name"
    started=$SECONDS
    # Inside `if` or `||`, a function would go on after a failed command.
    set +e
    (
      set -e
      "$1_$name"
    )
    status=$?
    set -e
    [ $status = 0 ] || failed+=("$name")
    say "$1 $name: $([ $status = 0 ] && echo passed || echo FAILED) in $((SECONDS - started)) s"
  done
  [ ${#failed[@]} = 0 ] || fail "failed: ${failed[*]}"
}
